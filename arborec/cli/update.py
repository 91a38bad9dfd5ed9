"""`arborec update`."""

from argparse import SUPPRESS

from arborec.cli.flags import Parser
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.studies.update.run import FIXED, Update, update


def main(arguments: list[str]) -> None:
    parser = Parser(
        "update",
        "Add new rows to a run, and continue from its weights with its settings. "
        "The files are read with the run's --data.X options, unless you give others.",
        "RUN FILE [FILE ...] --out DIR [options]",
    )
    parser.add_argument(
        "run", metavar="RUN", help="a run of train, auto or update; it is only read"
    )
    parser.add_argument("data", nargs="+", metavar="FILE", help="the new rows")
    parser.add_argument("--out", metavar="DIR", required=True, help="the new run's directory")
    parser.add_settings("update", Update)
    parser.add_settings("data", DataSettings, "data.", without=(*FIXED, *SPLIT_NAMES, "member"))
    parser.add_argument(
        "--trainer.X", default=SUPPRESS, metavar="X", help="an argument of Lightning's Trainer"
    )
    for flag in {argument.partition("=")[0] for argument in arguments} - {"--trainer.X"}:
        if flag.startswith("--trainer."):
            parser.add_argument(flag, nargs="?", const="True", help=SUPPRESS)
    run = update(**vars(parser.parse_args(arguments)))
    size_template = "{users:,} users, {items:,} items and {train:,} interactions"
    print(
        f"{size_template.format(**run.metrics['counts'])}; "
        f"{run.metrics['seconds']['total']:.0f} s. Saved in {run.folder}"
    )
