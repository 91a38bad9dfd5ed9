"""`arborec auto`."""

from typing import Any

from rich import box
from rich.table import Table

from arborec.cli.flags import Parser, parse_flags
from arborec.cli.tables import print_run
from arborec.config.options import ScoringSettings
from arborec.datamodules.options import DataSettings
from arborec.studies.auto import auto
from arborec.studies.auto.options import Auto
from arborec.terminal import PipeSafeConsole


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    if flags.pop("help", None):
        _build_help_parser().print_help()
        return
    run = auto(**flags)
    metrics = run.metrics
    _print_ensemble_members(metrics["parts"], run.config["monitor"])
    print_run(metrics, run.config["monitor"])
    print(f"{metrics['seconds']['total']:.0f} s. Saved in {run.folder}")


def _print_ensemble_members(members: dict[str, Any], monitor: str) -> None:
    table = Table("part", f"valid {monitor}", "weight", box=box.SIMPLE_HEAD, show_edge=False)
    for name, member in members.items():
        table.add_row(name, f"{member['valid']:.4f}", f"{member['weight']:.2f}")
    PipeSafeConsole().print(table, "")


def _build_help_parser() -> Parser:
    parser = Parser(
        "auto",
        "Fit the models that suit the data, select their settings and an ensemble on validation, "
        "and score it on test.",
    )
    flags = {
        "--data X": "a catalogue name, a file or a directory [grocery]",
        "--out DIR": "the run directory [runs/auto-data]",
        "--resume DIR": "continue the run in this directory",
        "--config FILE": "a YAML file of flags; typed flags override it",
        "--backbone X": "train this as the only trained member, with options as in train",
        "--ssl X": "train it with this objective; alone, on lightgcn",
        "--trainer.X X": "an argument of Lightning's Trainer, such as --trainer.accelerator cpu",
    }
    for usage, text in flags.items():
        flag, value = usage.split()
        parser.add_argument(flag, metavar=value, help=text)
    parser.add_settings("auto", Auto)
    parser.add_settings("scoring", ScoringSettings)
    parser.add_settings("data", DataSettings, "data.")
    return parser
