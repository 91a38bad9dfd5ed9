"""Flags and their help, derived from typed settings.

jsonargparse cannot read these flags: given `--data a.csv --data.core 5`, it drops the file's name.
"""

import argparse
import re
from typing import Any, Literal, NoReturn, get_args, get_origin

from arborec.errors import ArborecError
lazy from arborec.settings import Config, Settings, is_list_field


def parse_flags(arguments: list[str]) -> Config:
    """Return each flag's value as a string. The command validates them against its components."""
    values_by_flag: dict[str, list[str]] = {}
    values = None
    for argument in arguments:
        argument = {"-h": "--help", "-k": "--k"}.get(argument, argument)
        if flag := re.fullmatch(r"--([^=]+)(?:=(.*))?", argument, flags=re.DOTALL):
            if flag[1] == "data.where" and flag[1] in values_by_flag:
                raise ArborecError("--data.where is given twice; join the conditions with ;")
            values = values_by_flag[flag[1]] = [] if flag[2] is None else [flag[2]]
        elif values is None:
            raise ArborecError(f"expected a flag such as --data, not {argument!r}")
        else:
            values.append(argument)
    flags: Config = {
        name: " ".join(values) if values else "True" for name, values in values_by_flag.items()
    }
    if len(values_by_flag.get("data", ())) > 1:
        flags["data"] = values_by_flag.pop("data")
    for name in ("out", "resume", "config", "data"):
        if name in values_by_flag and len(values_by_flag[name]) != 1:
            raise ArborecError(
                f"--{name} takes one value, and got {len(values_by_flag[name])}; "
                "quote a path with spaces"
            )
    return flags


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line."""

    def __init__(self, command: str, description: str, usage: str = "[options]") -> None:
        super().__init__(
            prog=f"arborec {command}",
            usage=f"%(prog)s {usage}",
            description=description,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=34),
        )

    def error(self, message: str) -> NoReturn:
        raise ArborecError(f"{message} (see `{self.prog} --help`)")

    def add_settings(
        self,
        title: str,
        settings: type[Settings],
        prefix: str = "",
        default_text: str | None = None,
        short: dict[str, str] | None = None,
        without: tuple[str, ...] = (),
    ) -> None:
        """Add a flag for each field. The parsed result has only the typed flags, as strings."""
        group = self.add_argument_group(title)
        for name, field in settings.model_fields.items():
            if name in without:
                continue
            annotations = (field.annotation, *get_args(field.annotation))
            choices = [
                c
                for annotation in annotations
                if get_origin(annotation) is Literal
                for c in get_args(annotation)
            ]
            options: dict[str, Any] = {"metavar": "|".join(map(str, choices)) or "X"}
            if bool in annotations:
                options = {"nargs": "?", "const": "True", "metavar": "BOOL"}
            elif is_list_field(field):
                options.update(nargs="+", action=_JoinValuesAction)
            default = default_text or (None if field.is_required() else field.default)
            help_text = (field.description or "") + (
                "" if default in (None, ()) else f" [{default}]"
            )
            group.add_argument(
                *([short[name]] if short and name in short else []),
                f"--{prefix}{name}",
                default=argparse.SUPPRESS,
                help=help_text.replace("%", "%%"),
                **options,
            )


class _JoinValuesAction(argparse.Action):
    """Makes `--k 10 20` equivalent to `--k=[10, 20]`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))
