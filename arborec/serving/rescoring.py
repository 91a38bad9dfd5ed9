"""Evaluation of a saved model. It stores its split, so the data file is not needed."""

from collections.abc import Sequence
from pathlib import Path

from arborec.datamodules.split import SPLIT_NAMES
from arborec.errors import ArborecError
from arborec.evaluation.groups import GroupRecall, compute_group_recalls
from arborec.serving.buy_again import COUNT_ONLY_RULE, evaluate_rule, select_rule
from arborec.serving.model_directory import HEADER_FILE
from arborec.serving.store import SavedModel

MetricsBySplit = dict[str, dict[str, float]]


def load_tested_model(run_directory: Path) -> SavedModel:
    """Load `tested_model/` if the run has a final fit, and otherwise `model/`."""
    tested_directory = run_directory / "tested_model"
    has_final_fit = (tested_directory / HEADER_FILE).is_file()
    model = SavedModel.read(tested_directory if has_final_fit else run_directory)
    if "test" in model.fitted_on:
        raise ArborecError(
            f"{run_directory} was fitted on its test rows too; evaluate the run's tested_model/"
        )
    if not model.get_seen_matrix("test").nnz:
        raise ArborecError(
            f"{run_directory} has no held-out rows, because an update fits all rows; "
            "evaluate the run that train or auto wrote"
        )
    return model


def evaluate_saved_model(
    model: SavedModel, cutoffs: Sequence[int], metrics: Sequence[str] = ()
) -> tuple[MetricsBySplit, list[GroupRecall]]:
    """Return the metrics of each split that `model` was not fitted on, and test recall by group."""
    split, score_function, metrics_by_split = (
        model.to_split(),
        model.scorer.build_score_function(model.fitted),
        {},
    )
    for split_name in SPLIT_NAMES[len(model.fitted_on) :]:
        held_out = split.build_held_out(split_name, model.fitted)
        result = held_out.evaluate_numpy_ranking(score_function, cutoffs, metrics)
        metrics_by_split[split_name] = result.scores
    return metrics_by_split, compute_group_recalls(held_out, result)


def evaluate_buy_again(
    model: SavedModel, cutoffs: Sequence[int], metrics: Sequence[str] = ()
) -> dict[str, MetricsBySplit]:
    """Return the metrics of buy-again, and of ranking by each user's own counts."""
    model.check_has_counts()
    split, fitted_on = model.to_split(), model.fitted_on
    if (
        not split.count_interactions("test")
        .counts.multiply(split.count_interactions(*fitted_on).counts)
        .nnz
    ):
        raise ArborecError(
            "--buy_again: no test row repeats an earlier (user, item) pair; train on data with "
            "repeats, split by time, as with --data.split global_time"
        )
    return {
        rule_name: {
            split_name: evaluate_rule(split, fitted_on, split_name, rule, cutoffs, metrics)
            for split_name in SPLIT_NAMES[len(fitted_on) :]
        }
        for rule_name, rule in {
            "buy_again": select_rule(split),
            "own_counts": COUNT_ONLY_RULE,
        }.items()
    }
