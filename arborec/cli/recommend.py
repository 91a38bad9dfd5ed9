"""`arborec recommend`."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from arborec.cli.flags import Parser
from arborec.errors import ArborecError
from arborec.files import annotate_write_errors, normalize_path
from arborec.serving.output import SUFFIX_HELP, write_csv, write_file
from arborec.serving.recommender import EXCLUDED_SPLITS, Recommender
lazy from arborec.datamodules.readers.id_list import read_ids

_ID_FLAGS = {
    "user": "for these users",
    "history": "for a new user with these items; with --user, that user's new items",
    "similar": "the items nearest to each of these",
    "allow": "only these items",
    "deny": "never these items",
}
_BOOLEAN_FLAGS = {
    "buy_again": "rank each user's own items by their repurchase score",
    "explain": "add `because`: the history item that contributes most to each score",
    "fallback": "return best-sellers for unknown ids, and mark them in `source`",
    "replace": "let --out replace an existing file, atomically",
}
_CONFLICTING_FLAGS = {
    "all": ("history",),
    "similar": ("history", "explain", "buy_again"),
    "similar_all": ("history", "explain", "buy_again"),
    "buy_again": ("history", "explain", "exclude"),
}


def main(arguments: list[str]) -> None:
    flags = _parse_arguments(arguments)
    if flags.out is not None:
        write_file(_require_recommendations(flags), flags.out, flags.replace)
        return
    is_single_query = flags.user or flags.similar or flags.history
    tables = _stream_recommendations(flags) if is_single_query else _require_recommendations(flags)
    sys.stdout.flush()
    with annotate_write_errors("standard output"):
        write_csv(tables, sys.stdout.buffer)


def _require_recommendations(flags: argparse.Namespace) -> Iterator[pa.Table]:
    """Yield the non-empty tables. A batch job with none fails, so that no consumer loads it."""
    tables = filter(len, _stream_recommendations(flags))
    if (first_table := next(tables, None)) is None:
        causes = [f"--{name}" for name in (*_ID_FLAGS, "exclude") if getattr(flags, name)]
        causes += [f"{flag} {path}" for flag, path in _get_id_files(flags).items()]
        raise ArborecError(
            "the request gives no recommendations, so nothing was written; "
            f"check {', '.join(causes) or '--exclude'}"
        )
    yield first_table
    yield from tables


def _get_id_files(flags: argparse.Namespace) -> dict[str, Path]:
    return {
        f"--{name}_file": path for name in _ID_FLAGS if (path := getattr(flags, f"{name}_file"))
    }


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "recommend",
        "Write top-k recommendations as CSV: user,rank,item,score, and name if items have names. "
        "A --X_file holds one id per line.",
        "RUN (--user ID ... | --all | --history ITEM ... | --similar ITEM ...) [options]",
    )
    parser.add_argument(
        "run", type=normalize_path, metavar="RUN", help="a run directory, or its model/"
    )
    query_group = parser.add_mutually_exclusive_group()
    query_group.add_argument("--all", action="store_true", help="for every user")
    query_group.add_argument(
        "--similar_all", action="store_true", help="the items nearest to every item"
    )
    for name, help_text in _ID_FLAGS.items():
        group = query_group if name in ("user", "similar") else parser
        nargs = "*" if name == "history" else "+"  # A history may be empty.
        group.add_argument(f"--{name}", nargs=nargs, action="extend", metavar="ID", help=help_text)
        group.add_argument(f"--{name}_file", type=normalize_path, metavar="FILE")
    parser.add_argument("-k", "--k", type=int, default=10, help="items per query [%(default)s]")
    parser.add_argument(
        "--exclude",
        choices=list(EXCLUDED_SPLITS),
        help="exclude all of the user's items, those of train and valid, or none "
        "[known; none if the run had --data.seen candidates]",
    )
    parser.add_argument(
        "--out", type=normalize_path, metavar="FILE", help=f"a new file: {SUFFIX_HELP}"
    )
    for name, help_text in _BOOLEAN_FLAGS.items():
        parser.add_argument(f"--{name}", action="store_true", help=help_text)
    flags = parser.parse_args(_escape_dashed_ids(arguments, parser))

    active_flags = {
        name.removesuffix("_file")
        for name, value in vars(flags).items()
        if value not in (None, False)
    }
    if not active_flags & {"user", "all", "history", "similar", "similar_all"}:
        parser.error("one of the arguments --user, --all, --history or --similar is required")
    for name, excluded_flags in _CONFLICTING_FLAGS.items():
        if name in active_flags and (conflicts := active_flags.intersection(excluded_flags)):
            parser.error(f"--{min(conflicts)} cannot be combined with --{name}; remove one of them")
    if flags.replace and flags.out is None:
        parser.error("--replace needs --out FILE; add it, or remove --replace")
    for flag, path in _get_id_files(flags).items():
        if flags.out is not None and flags.out.resolve() == path.resolve():
            parser.error(f"--out {flags.out} is also the {flag}; choose another path")
    return flags


def _escape_dashed_ids(arguments: list[str], parser: Parser) -> list[str]:
    """Prefix an id such as `-Xq10` with a space, so that argparse reads it as a value.

    Spaces around an id are ignored. A possible flag (`-n`, `--fallbak`) is an error.
    """
    flag_names = {"h", "help", *vars(parser.parse_args(["RUN"]))}
    escaped, current_flag = [], ""
    for argument in arguments:
        name = argument.lstrip("-").partition("=")[0]
        if re.fullmatch(r"--|-k\d+", argument) or (argument.startswith("-") and name in flag_names):
            current_flag = argument
        elif argument.startswith("-") and current_flag.removeprefix("--") in _ID_FLAGS:
            if re.fullmatch(r"--.*|-[A-Za-z]", argument):
                parser.error(
                    f"unknown flag {argument}; if it is an id, write {current_flag}={argument}"
                )
            argument = f" {argument}"
        escaped.append(argument)
    return escaped


def _stream_recommendations(flags: argparse.Namespace) -> Iterator[pa.Table]:
    recommender = Recommender.load(flags.run)
    users, history, similar, allow, deny = (_collect_ids(flags, name) for name in _ID_FLAGS)
    options = {"k": flags.k, "allow": allow, "deny": deny, "fallback": flags.fallback}
    if flags.similar_all or similar is not None:
        return recommender.stream_similar(similar, **options)
    if flags.buy_again:
        return recommender.stream_buy_again(users, **options)
    options |= {"exclude": flags.exclude, "explain": flags.explain}
    if users is None and history is not None:
        return iter([recommender.for_history(history, **options)])
    return recommender.stream(users, history=history, **options)


def _collect_ids(flags: argparse.Namespace, name: str) -> list[str] | None:
    inline_ids, path = getattr(flags, name), getattr(flags, f"{name}_file")
    if path is None:
        return inline_ids
    return [*(inline_ids or []), *read_ids(path)]
