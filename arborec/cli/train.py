"""`arborec train`."""

from arborec.cli.flags import Parser, parse_flags
from arborec.cli.tables import print_run
from arborec.config.options import BaselineSettings, TrainingSettings, ValidationSettings
from arborec.config.registry import BASE_CLASSES
from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.settings import Config
from arborec.training.run import train


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    if flags.pop("help", None):
        _build_help_parser(flags).print_help()
        return
    if "callbacks" in flags:
        raise ArborecError(
            "--callbacks is not a flag; pass callbacks= to `arborec.train` in Python"
        )
    run = train(**flags)
    if run.rank == 0:
        metrics = run.metrics
        print_run(metrics, run.config["monitor"])
        epoch_text = "Best epoch {best_epoch} of {epochs}; " if metrics["epochs"] else ""
        seconds = metrics["seconds"]["total"]
        print(f"{epoch_text.format(**metrics)}{seconds:.0f} s. Saved in {run.folder}")


def _build_help_parser(flags: Config) -> Parser:
    parser = Parser(
        "train",
        "Train a model, select its epoch on validation and score it on test. "
        "With --backbone, --ssl or --loss, this help lists that component's options. "
        "A recipe overrides the defaults in brackets; a run's config.yaml has the values it used.",
    )
    parser.add_argument("--out", metavar="DIR", help="the run directory [runs/backbone-ssl-data]")
    parser.add_argument("--resume", metavar="DIR", help="continue the run in this directory")
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of flags; typed flags override it"
    )
    parser.add_argument("--trainer.X", metavar="X", help="an argument of Lightning's Trainer")
    if "baseline" not in flags:
        parser.add_argument(
            "--baseline", metavar="X", help=BaselineSettings.model_fields["baseline"].description
        )
    component_flags = {key: flags[key] for key in BASE_CLASSES if key in flags}
    for prefix, group in RunConfig.parse(component_flags).get_option_groups():
        settings = type(group)
        title = settings.__name__.removesuffix("Settings").lower()
        default_text = (
            "the recipe's" if settings in (TrainingSettings, ValidationSettings) else None
        )
        parser.add_settings(title, settings, prefix, default_text)
    return parser
