"""`arborec tune`."""

from arborec.cli.flags import parse_flags
from arborec.cli.studies import print_help
from arborec.studies.tune import TuneSettings, tune


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    if flags.pop("help", None):
        print_help(
            "tune",
            "Search each method's options on validation; a typed flag is fixed.",
            TuneSettings,
        )
        return
    for label, result in tune(**flags).items():
        untuned_text = (
            "" if result.untuned_score is None else f" (untuned {result.untuned_score:.4f})"
        )
        print(
            f"{label}: valid {result.monitor} {result.score:.4f}{untuned_text}; "
            f"config in {result.config}"
        )
