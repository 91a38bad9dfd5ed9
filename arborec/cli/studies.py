"""The help that `compare` and `tune` share."""

from arborec.cli.flags import Parser
from arborec.settings import Settings
from arborec.studies.method_grid import MethodGrid


def print_help(command: str, summary: str, command_settings: type[Settings]) -> None:
    parser = Parser(
        command,
        f"{summary} Any flag of `arborec train` goes to every method that has it. "
        "The same command continues after an interruption.",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a YAML file of flags; typed flags override it"
    )
    parser.add_argument("--vary.FLAG", nargs="+", metavar="X", help="a method for each value")
    parser.add_settings("methods", MethodGrid)
    parser.add_settings(command, command_settings)
    parser.print_help()
