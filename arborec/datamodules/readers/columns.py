"""Assign columns to the roles user, item, rating, time and name."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arborec.datamodules.options import IGNORE, DataSettings
from arborec.datamodules.readers import events
from arborec.datamodules.readers.cells import format_printable, simplify_name
from arborec.errors import ArborecError

log = logging.getLogger("arborec")

SAMPLE_ROWS = 200
_USER = "user|customer|client|member|reviewer|visitor|household|shopper|buyer|reader|listener"
_ITEM = "item|product|movie|film|book|business|article|track|song|artist|game|venue|video|anime"
_ID = "(id|idx|no|number|code)"
_ITEM_NAME = f"({_ITEM})(name|title)|title"
# Per role, patterns over simplified names. The first pattern that matches a column wins.
_NAME_PATTERNS = {
    "user": [f"({_USER}){_ID}?|uid", f"({_USER})name"],
    "item": [f"({_ITEM}){_ID}?|iid|(parent)?asin|isbn|sku|stockcode", _ITEM_NAME],
    "rating": [
        f"({_ITEM}|user|star)?ratings?|stars|overall|label|clicked|liked",
        "score|(is)?click|is(clicked|liked?)",
    ],
    "time": [
        "(unix|event|order|invoice|purchase|review|transaction)?(timestamp|datetime|time|date)"
        "|ts|createdat|unixreviewtime"
    ],
    "name": [_ITEM_NAME, "name", f"({_ITEM})?description"],
}
# The fallback for a rating column, because a return has a negative quantity.
_QUANTITY = f"({_ITEM}|order)?(quantity|qty|units)"
_ROLES = tuple(_NAME_PATTERNS)


def find_candidate_columns(role: str, header: Sequence[str], settings: DataSettings) -> list[int]:
    """Return the indices of the columns that match the role's flag, or else its name patterns."""
    if requested := getattr(settings, role):
        return _find_by_name(requested, header)
    names = [simplify_name(name) for name in header]
    fallbacks = [_QUANTITY] if role == "rating" and settings.min_rating is None else []
    for pattern in _NAME_PATTERNS[role] + fallbacks:
        matches = {index: name for index, name in enumerate(names) if re.fullmatch(pattern, name)}
        if matches:
            # `product` only describes `product_id`, and `asin` is a variant of `parent_asin`.
            return [
                index
                for index, name in matches.items()
                if name + "id" not in names and "parent" + name not in matches.values()
            ]
    return []


def find_columns(
    source: str, header: Sequence[str], rows: Sequence[Sequence[Any]], settings: DataSettings
) -> dict[str, int]:
    """Return the index of the column of each role. `rows` is a sample of the first rows."""

    def build_error(problem: str) -> ArborecError:
        return build_column_error(source, problem, [header, *rows] if any(header) else rows)

    ignores_rating = settings.rating == IGNORE
    settings = _resolve_numeric_flags(header, settings, build_error)
    required = {"user": True, "item": True, "rating": settings.min_rating is not None}
    if settings.requires_times:
        required["time"] = True
    required["name"] = False
    settings = _apply_resolved_columns(header, settings, required)
    columns: dict[str, int] = {}
    for role in sorted(required, key=lambda role: not getattr(settings, role)):
        requested = getattr(settings, role)
        if requested == IGNORE and not required[role]:
            continue
        matches = find_candidate_columns(role, header, settings)
        unassigned = [index for index in matches if index not in columns.values()]
        if len(unassigned) == 1:
            columns[role] = unassigned[0]
            continue
        if unassigned and (requested or role != "name"):
            problem = f"the {role} could be " + " or ".join(
                repr(header[index]) for index in unassigned
            )
        elif requested:
            problem = f"column {requested!r} " + (
                "has another role" if matches else "does not exist"
            )
        elif required[role]:
            problem = f"found no {role} column"
        else:
            continue
        raise build_error(f"{problem}; give its name or number with --data.{role}")
    for name, *_ in settings.conditions:
        matches = _find_by_name(name, header) or _find_by_name(f"#{name}", header)
        if len(matches) != 1:
            raise build_error(
                f"--data.where needs one column {name!r}, and there are {len(matches)}; "
                "give its exact name or its number"
            )
        columns[events.WHERE + name] = matches[0]
    time_columns = (
        [] if settings.time == IGNORE else find_candidate_columns("time", header, settings)
    )
    if len(time_columns) == 1 and time_columns[0] not in columns.values():
        columns.setdefault("time", time_columns[0])
    elif len(time_columns) > 1 and "time" not in columns:
        names = " or ".join(repr(header[index]) for index in time_columns)
        log.warning("%s: times are not used; pass --data.time with %s.", source, names)
    has_rating = "rating" in columns or ignores_rating
    return columns | _find_columns_to_check(header, rows, settings, columns, has_rating)


def _apply_resolved_columns(
    header: Sequence[str], settings: DataSettings, required: dict[str, bool]
) -> DataSettings:
    """Assign each role without a flag to the column that it had in the earlier data.

    If `header` lacks that column, the role is detected again. The exception is `name`, because
    another column could hold personal names, which would then be shown in recommendations.
    """
    overrides = {}
    for role, column in settings.resolved_options.items():
        if role not in _ROLES or getattr(settings, role):
            continue
        if column != IGNORE and _find_by_name(column, header):
            overrides[role] = column
        elif role == "name" or (column == IGNORE and not required.get(role)):
            overrides[role] = IGNORE
    return settings.model_copy(update=overrides)


def is_quantity_column(name: str) -> bool:
    return bool(re.fullmatch(_QUANTITY, simplify_name(name)))


def resolve_columns(labels: Mapping[str, str], settings: DataSettings) -> dict[str, str]:
    """Return the column name of each role, or `ignore` if it has no column.

    Roles assigned by position are omitted, as the same flag or convention assigns them again.
    """
    return {
        role: labels.get(role, IGNORE)
        for role in _ROLES
        if role not in labels or find_candidate_columns(role, [labels[role]], settings)
    }


def _find_columns_to_check(
    header: Sequence[str],
    rows: Sequence[Sequence[Any]],
    settings: DataSettings,
    columns: dict[str, int],
    has_rating: bool,
) -> dict[str, int]:
    """Return the index, by role, of each unassigned column that may hold events or labels."""
    assigned = {*columns.values(), *find_candidate_columns("time", header, settings)}
    result = {}
    for index, name in enumerate(header):
        # An unnamed column in a header is a row index.
        if index not in assigned and (name or not any(header)):
            sample = [row[index] for row in rows if len(row) == len(header)]
            if role := events.infer_unused_role(name, sample, has_rating):
                result[role + (name or str(index + 1))] = index
    return result


def _find_by_name(requested: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns named `requested`, or of a position such as `#2`."""
    exact_matches = [index for index, name in enumerate(header) if name.strip() == requested]
    if re.fullmatch(r"#\d+", requested):
        return [
            index for index in range(len(header)) if f"#{index + 1}" == requested
        ] or exact_matches
    simplified = simplify_name(requested)
    return exact_matches or [
        index
        for index, name in enumerate(header)
        if simplified and simplify_name(name) == simplified
    ]


def _resolve_numeric_flags(
    header: Sequence[str], settings: DataSettings, build_error: Callable[[str], ArborecError]
) -> DataSettings:
    """Interpret numeric flags either all as column names (pandas' 0, 1, 2) or all as positions."""
    flags = {role: getattr(settings, role) or "" for role in _ROLES}
    names = {role: flag for role, flag in flags.items() if flag.isdigit()}
    positions = {role: f"#{flag}" for role, flag in names.items()}
    by_name = [_find_by_name(flag, header) for flag in names.values()]
    by_position = [_find_by_name(flag, header) for flag in positions.values()]
    if not all(by_name):
        return settings.model_copy(update=positions)
    if all(by_position) and by_name != by_position:
        role, number = next(iter(names.items()))
        raise build_error(
            f"--data.{role} {number} could be a column's name or its position; "
            f"give positions from 1, as in --data.{role} '#{number}'"
        )
    return settings


def build_column_error(source: str, problem: str, rows: Sequence[Sequence[Any]]) -> ArborecError:
    """Return an error that shows the first rows, from which the user can choose the flags."""
    lines = (" | ".join(format_printable(str(cell), 30) for cell in row[:20]) for row in rows[:4])
    preview = "".join(f"\n  {line}" for line in lines)
    return ArborecError(f"{source}: {problem}. First rows:{preview}")
