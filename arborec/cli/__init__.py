"""The `arborec` command. It imports only what the selected subcommand needs."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from arborec import __version__
from arborec.errors import ArborecError, Interrupted
from arborec.training.interrupts import handle_interrupts

COMMANDS = {
    "auto": "fit the models that suit the data, and select an ensemble of them",
    "train": "train a model, select its epoch on validation and score it on test",
    "data": "show what a data set holds, what is dropped and how it is split",
    "recommend": "write top-k recommendations from a trained run, by the data's own ids",
    "update": "add new rows to a run, and continue from its weights",
    "evaluate": "score a trained run again, with other cut-offs or metrics",
    "export": "write user and item vectors for a vector index",
    "compare": "train backbones x objectives x seeds on one split, and write their table",
    "tune": "search each method's options on validation, with equal budgets",
    "report": "write one HTML page about a run or a comparison",
}


class _PandasBlocker:
    """An import finder that makes pandas look uninstalled."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(f"arborec {__version__}")
        return 0
    if command in ("-h", "--help"):
        print("usage: arborec COMMAND [options] | --version\n")
        for name, summary in COMMANDS.items():
            print(f"  {name:<11}{summary}")
        print("\n`arborec COMMAND --help` lists a command's options.")
        return 0
    logger = logging.getLogger("arborec")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    try:
        if command not in COMMANDS:
            raise ArborecError(f"unknown command {command!r}; valid: {', '.join(COMMANDS)}")
        if argv is None and command in ("recommend", "evaluate", "export"):
            # PyArrow imports pandas, if it is installed, on its first conversion. That would double
            # the start-up time of these commands, which pass it no pandas object.
            sys.meta_path.insert(0, _PandasBlocker())
        with handle_interrupts():  # Importing PyTorch takes seconds.
            importlib.import_module(f"arborec.cli.{command}").main(arguments)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python's final flush would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ArborecError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Interrupted as interruption:
        return 128 + interruption.signal
    except KeyboardInterrupt:
        return 130
    return 0
