"""`arborec report`."""

from arborec.cli.flags import Parser
from arborec.studies.report import report


def main(arguments: list[str]) -> None:
    parser = Parser("report", "Write one self-contained HTML page.", "DIR [options]")
    parser.add_argument("directory", metavar="DIR", help="a run or a comparison")
    parser.add_argument("--out", metavar="FILE", help="a new file [DIR/report.html]")
    parser.add_argument(
        "--charts", metavar="DIR", help="a new directory for each chart as an SVG file"
    )
    flags = parser.parse_args(arguments)
    print(report(flags.directory, flags.out, flags.charts))
