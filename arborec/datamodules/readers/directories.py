"""Selecting the files to read in a directory or an archive, and the split that each belongs to."""

import logging
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.datamodules.readers.cells import format_printable
from arborec.datamodules.readers.files import InputFile
from arborec.errors import ArborecError
from arborec.files import normalize_path

log = logging.getLogger("arborec")

_SHARD_NAME = r"part[-._]\d.*"
_SPLIT_KEYWORDS = frozendict(
    train="train|training|trn",
    valid="valid|val|validate|validation|dev",
    test="test|testing|tst",
)
# The names that RecBole and MovieLens give their interaction files.
_INTERACTION_FILE_NAME = r".*\.inter|ratings\.\w+|u\.data"
_SPLIT_FLAGS_ADVICE = "name each split's file with --data.train, --data.valid and --data.test"
_MAX_LISTED_NAMES = 10


def list_files(directory: Path) -> list[InputFile]:
    """Return the files in `directory`, and the shards in its immediate subdirectories."""
    paths = [*directory.iterdir(), *directory.glob("*/part[-._][0-9]*")]
    return [
        InputFile.from_path(path, path.relative_to(directory).as_posix())
        for path in sorted(paths)
        if path.is_file()
    ]


def select_files(
    source: str, files: list[InputFile], settings: DataSettings, directory: Path | None = None
) -> dict[str | None, list[InputFile]]:
    """Return the files of a fixed split by split name, or those of a single table under `None`."""
    # A table is one file, or the directory of shards that Spark or Dask wrote.
    files_by_table: dict[str, list[InputFile]] = {}
    for file in files:
        if not file.is_auxiliary:
            is_shard = re.fullmatch(_SHARD_NAME, file.base_name) and not settings.member
            name = str(PurePosixPath(file.name).parent) if is_shard else file.name
            files_by_table.setdefault(name, []).append(file)
    if settings.member:
        name = _resolve_name(source, files_by_table, "member", settings.member)
        return {None: files_by_table[name]}
    overrides = {}
    for split_name, name in settings.split_files.items():
        if directory and name not in files_by_table:
            path = directory / normalize_path(name)
            if path.is_file():
                files_by_table[name] = [InputFile.from_path(path)]
        overrides[split_name] = _resolve_name(source, files_by_table, split_name, name)
    names = list(files_by_table)
    selected: list[tuple[str | None, str]] = [*_assign_splits(source, names, overrides).items()]
    selected = selected or [(None, _find_single_table(source, names))]
    if unread := [name for name in names if name not in dict(selected).values()]:
        log.warning(
            "Not read in %s: %s. To use one, %s.",
            source,
            _format_names(unread),
            _SPLIT_FLAGS_ADVICE,
        )
    return {split_name: files_by_table[name] for split_name, name in selected}


def _resolve_name(source: str, names: Collection[str], option: str, requested: str) -> str:
    """Return the one name that equals `requested`, or has it as its base name."""
    if requested in names:
        return requested
    matches = [name for name in names if _get_base_name(name) == requested]
    if len(matches) != 1:
        raise ArborecError(
            f"--data.{option} {requested} must name one file, and matches {len(matches)}; "
            f"{_describe_contents(source, names)}; pass one of those names"
        )
    return matches[0]


def _assign_splits(source: str, names: list[str], overrides: dict[str, str]) -> dict[str, str]:
    """Return the file name of each split, or an empty dict if `names` are not a fixed split.

    The test file is named `test.*` or `*.test.*`, or like the train file with the keyword replaced.
    """
    unassigned = [name for name in names if name not in overrides.values()]
    standard_names = {
        split_name: [
            name
            for name in unassigned
            if re.match(rf"(.*\.)?({keywords})\.", _get_base_name(name), re.I)
        ]
        for split_name, keywords in _SPLIT_KEYWORDS.items()
    }

    def find_counterparts(train_name: str, split_name: str) -> list[str]:
        if not (pattern := _mask_keyword(train_name, "train")):
            return []
        return [name for name in unassigned if _mask_keyword(name, split_name) == pattern]

    train_names = [overrides["train"]] if "train" in overrides else standard_names["train"]
    if not train_names and (overrides or not any(map(_is_interaction_file, names))):
        train_names = [name for name in unassigned if find_counterparts(name, "test")]
    matches = {"train": train_names}
    for split_name in SPLIT_NAMES[1:]:
        if split_name in overrides:
            matches[split_name] = [overrides[split_name]]
        else:
            counterparts = find_counterparts(train_names[0], split_name) if train_names else []
            matches[split_name] = counterparts or standard_names[split_name]
    for split_name, candidates in matches.items():
        if len(candidates) > 1:
            raise ArborecError(
                f"{source} has several files for the {split_name} split: "
                f"{_format_names(candidates)}; {_SPLIT_FLAGS_ADVICE}"
            )
    assignment = {key: candidates[0] for key, candidates in matches.items() if candidates}
    if len(set(assignment.values())) < len(assignment):
        assigned = ", ".join(f"{key}={format_printable(name)}" for key, name in assignment.items())
        raise ArborecError(
            f"{source}: one file cannot be two splits ({assigned}); {_SPLIT_FLAGS_ADVICE}"
        )
    if {"train", "test"} <= assignment.keys():
        return assignment
    if overrides or (assignment and len(names) > 1):
        raise ArborecError(
            f"a fixed split needs train.* and test.*, and {_describe_contents(source, names)}; "
            f"{_SPLIT_FLAGS_ADVICE}, or one file to split with --data.member"
        )
    return {}


def _mask_keyword(name: str, split_name: str) -> str | None:
    """Return `shop_*.csv` for `shop_train.csv` or `shop_Train.csv`; None without the keyword."""
    keyword = rf"(?:(?<![A-Za-z])|(?=[A-Z]))(?i:{_SPLIT_KEYWORDS[split_name]})(?![a-z])"
    pattern, match_count = re.subn(keyword, "*", _get_base_name(name))
    return pattern.lower() if match_count else None


def _find_single_table(source: str, names: list[str]) -> str:
    """Return the only name, or the only one that denotes an interaction file."""
    candidates = list(filter(_is_interaction_file, names)) or names
    if len(candidates) != 1:
        raise ArborecError(
            f"{_describe_contents(source, names)}; name one file to split with --data.member, "
            f"or {_SPLIT_FLAGS_ADVICE}"
        )
    return candidates[0]


def _is_interaction_file(name: str) -> bool:
    return bool(re.fullmatch(_INTERACTION_FILE_NAME, _get_base_name(name)))


def _get_base_name(name: str) -> str:
    return PurePosixPath(name).name


def _describe_contents(source: str, names: Collection[str]) -> str:
    return f"{source} has {_format_names(list(names)) or 'no data files'}"


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(format_printable, names[:_MAX_LISTED_NAMES])) + suffix
