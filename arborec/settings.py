"""Typed settings, and the flat `{"backbone.dim": 64}` form that flags and config files share."""

import inspect
import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple, Self, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, create_model
from pydantic.fields import FieldInfo

from arborec.errors import ArborecError

Config = dict[str, Any]
PathOption = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]


class Within(NamedTuple):
    """A log-scale search range, from the recipe's value / `factor` to its value * `factor`."""

    factor: float


# A search space. Keys are the component's options without a prefix, or run options such as `lr`.
Space = frozendict[str, list[Any] | Within]


class Settings(BaseModel):
    """A group of options. Each field is a flag, and its docstring is the flag's help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate typed or string `values`. An error is one line that names the flag."""
        for name in values:
            if name not in cls.model_fields:
                valid_flags = (
                    ", ".join(f"--{prefix}{field}" for field in cls.model_fields) or "none"
                )
                raise ArborecError(f"unknown option --{prefix}{name}; valid here: {valid_flags}")
        try:
            return cls(
                **{name: _coerce_value(v, cls.model_fields[name]) for name, v in values.items()}
            )
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = (
                first_error["msg"].removeprefix("Value error, ").replace("Input should", "must")
            )
            if not first_error["loc"]:
                raise ArborecError(reason) from None
            flag = f"--{prefix}{first_error['loc'][0]}"
            raise ArborecError(f"{flag} {first_error['input']}: {reason}") from None

    def to_flags(self, prefix: str = "") -> Config:
        """Return every option keyed by `prefix` + its name, with tuples as lists."""
        return {
            prefix + name: list(value) if isinstance(value, tuple) else value
            for name, value in self
        }


def _coerce_value(value: Any, field: FieldInfo) -> Any:
    """Parse `None` and `[10, 20]` as a sweep agent writes them. Pydantic parses other values."""
    if value in ("None", "null") and type(None) in get_args(field.annotation):
        return None
    if is_list_field(field) and isinstance(value, str | int):
        return split_list_value(value)
    return value


def is_list_field(field: FieldInfo) -> bool:
    annotations = (field.annotation, *get_args(field.annotation))
    return any(get_origin(annotation) in (list, tuple) for annotation in annotations)


def split_list_value(values: Any) -> list[Any]:
    """Return `values` as a list. A string such as `10 20` or `[10, 20]` is split."""
    if isinstance(values, list | tuple):
        return list(values)
    return [token.strip("'\"") for token in str(values).strip("[]()").replace(",", " ").split()]


@cache
def build_settings_class(component_class: type) -> type[Settings]:
    """Build a `Settings` class from the constructor parameters that have defaults."""
    hints: dict[str, Any] = {}
    for constructor in _iterate_constructors(component_class):
        hints = get_type_hints(constructor, include_extras=True) | hints
    fields: dict[str, Any] = {
        name: (hints.get(name, Any if default is None else type(default)), default)
        for name, default in get_default_options(component_class).items()
    }
    return create_model(component_class.__name__, __base__=Settings, **fields)


def get_default_options(component_class: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for constructor in _iterate_constructors(component_class):
        for name, parameter in inspect.signature(constructor).parameters.items():
            if parameter.default is not parameter.empty:
                defaults.setdefault(name, parameter.default)
    return defaults


def _iterate_constructors(component_class: type) -> Iterator[Any]:
    """Yield the class's `__init__`, then each parent's while `**options` are forwarded."""
    for cls in component_class.__mro__[:-1]:
        if constructor := vars(cls).get("__init__"):
            yield constructor
            if not inspect.getfullargspec(constructor).varkw:
                return


class Configurable:
    """A component that records its constructor arguments, so that a checkpoint can rebuild it."""

    constructor_options: dict[str, Any]
    """Every argument but the first, which is the graph, the backbone or the geometry."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        component = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[2:]
        vars(component)["constructor_options"] = (
            dict(zip(names, arguments[1:], strict=False)) | options
        )
        return component


def get_section(config: Mapping[str, Any], name: str) -> Config:
    """Return the entries `name.x` of a flat config, keyed by `x`."""
    prefix = f"{name}."
    return {k.removeprefix(prefix): v for k, v in config.items() if k.startswith(prefix)}


def parse_option_group[S: Settings](settings: type[S], config: Mapping[str, Any]) -> S:
    """Parse the top-level options of `config` that `settings` declares."""
    return settings.parse({k: v for k, v in config.items() if k in settings.model_fields})
