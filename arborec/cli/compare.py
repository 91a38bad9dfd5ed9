"""`arborec compare`."""

from arborec.cli.flags import parse_flags
from arborec.cli.studies import print_help
from arborec.errors import ArborecError
from arborec.studies.compare import CompareSettings, compare
from arborec.studies.formats import format_text


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    if flags.pop("help", None):
        print_help("compare", "Train methods and write their table.", CompareSettings)
        return
    table = compare(**flags)
    print(format_text(table))
    if table.unfinished:
        raise ArborecError(
            f"these runs failed, and are left out of the table: {', '.join(table.unfinished)}; "
            "fix the errors above, and run the same command again"
        )
