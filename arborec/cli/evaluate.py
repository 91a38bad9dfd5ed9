"""`arborec evaluate`."""

import json

from arborec.cli.flags import Parser
from arborec.cli.tables import print_groups, print_new_users, print_scores
from arborec.config.options import ScoringSettings
from arborec.files import normalize_path
from arborec.serving.cold_start import evaluate_cold_start
from arborec.serving.rescoring import (
    MetricsBySplit,
    evaluate_buy_again,
    evaluate_saved_model,
    load_tested_model,
)
from arborec.settings import parse_option_group


def main(arguments: list[str]) -> None:
    parser = Parser(
        "evaluate", "Evaluate a run's tested model again, without training.", "RUN [options]"
    )
    parser.add_argument(
        "run", type=normalize_path, metavar="RUN", help="a run directory, or its model/"
    )
    parser.add_argument("--groups", action="store_true", help="add test recall by group")
    parser.add_argument("--buy_again", action="store_true", help="evaluate buy-again instead")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_settings("metrics", ScoringSettings, short={"k": "-k"})
    flags = parser.parse_args(arguments)
    scoring = parse_option_group(ScoringSettings, vars(flags))
    if flags.buy_again and flags.groups:
        parser.error("--groups cannot be combined with --buy_again; remove one of them")
    model = load_tested_model(flags.run)
    if flags.buy_again:
        _print_buy_again_metrics(evaluate_buy_again(model, scoring.k, scoring.metrics), flags.json)
        return
    metrics_by_split, groups = evaluate_saved_model(model, scoring.k, scoring.metrics)
    cold_start = evaluate_cold_start(model, scoring.k, scoring.metrics)
    if flags.json:
        extras = {
            "new_users": cold_start and cold_start._asdict(),
            "groups": flags.groups and groups,
        }
        print(json.dumps(metrics_by_split | {key: value for key, value in extras.items() if value}))
        return
    print_scores(metrics_by_split)
    if cold_start:
        print_new_users(**cold_start._asdict())
    if flags.groups:
        print_groups(groups)


def _print_buy_again_metrics(metrics_by_rule: dict[str, MetricsBySplit], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics_by_rule))
        return
    for rule_name, metrics_by_split in metrics_by_rule.items():
        print(rule_name.replace("_", " ").capitalize())
        print_scores(metrics_by_split)
