"""The `provenance` section of a run's `config.yaml`: which options were typed, and which derived.

It is passed with the flags as `provenance.X`, so `train`, `build` and `compare` all apply it alike.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, Literal, Self

from arborec.config.options import (
    MethodSettings,
    SourceSettings,
    TrainingSettings,
    ValidationSettings,
)
from arborec.config.registry import BASE_CLASSES
from arborec.graph import Graph
from arborec.settings import Config, Settings, get_section

PROVENANCE = "provenance"
# The options that a recipe may set besides those of the components.
RECIPE_RUN_OPTIONS = frozenset({*TrainingSettings.model_fields, *ValidationSettings.model_fields})

Command = Literal["train", "auto"]


class Provenance(Settings):
    command: Command
    """The command that wrote the config."""
    typed: tuple[str, ...]
    """The derivable options that the user set, by flag, keyword or config file."""
    derived: dict[str, Any]
    """The other derivable options, with the values that the recipe or a default gave them."""
    graph_size: tuple[int, ...] | None
    """The users, items and edges that `derived` was derived for. `None` matches any graph."""
    method_hash: str | None
    """The `hash_method` that `derived` was derived for. `None` matches any method."""

    @classmethod
    def from_options(
        cls, command: Command, options: Config, typed: Iterable[str], graph: Graph | None = None
    ) -> Self:
        """For a run with these `options`, of which the user set those named in `typed`."""
        derivable = {key: value for key, value in options.items() if is_derivable(key)}
        typed_keys = derivable.keys() & set(typed)
        return cls(
            command=command,
            typed=tuple(key for key in derivable if key in typed_keys),
            derived={key: value for key, value in derivable.items() if key not in typed_keys},
            graph_size=None if graph is None else _get_graph_size(graph),
            method_hash=hash_method(options),
        )

    @classmethod
    def from_flags(cls, flags: Config) -> Self | None:
        values = get_section(flags, PROVENANCE)
        return cls.parse(values, f"{PROVENANCE}.") if values else None

    def to_prefixed_flags(self) -> Config:
        return self.to_flags(f"{PROVENANCE}.")

    def applies_to(self, flags: Config, graph: Graph) -> bool:
        """Whether `derived` still applies: same components, recipe and graph, and no flag unset."""
        return (
            self.method_hash in (None, hash_method(flags))
            and self.graph_size in (None, _get_graph_size(graph))
            and flags.keys() >= set(self.typed)
        )

    def pin_derived(self) -> Self:
        """Return a copy that matches everything, as a resumed run never derives a value again."""
        return self.model_copy(update={"typed": (), "graph_size": None, "method_hash": None})


def is_derivable(flag: str) -> bool:
    """Whether a recipe may set this option."""
    component_type, _, name = flag.partition(".")
    return flag in RECIPE_RUN_OPTIONS or (component_type in BASE_CLASSES and bool(name))


def strip_provenance(flags: Config) -> Config:
    return {key: value for key, value in flags.items() if not key.startswith(f"{PROVENANCE}.")}


def hash_method(flags: Config) -> str:
    """Hash the components and the recipe. A search and replace in the file cannot alter a hash."""
    values = MethodSettings().to_flags() | SourceSettings().to_flags() | flags
    names = " ".join(str(values.get(key)).lower() for key in (*BASE_CLASSES, "recipe"))
    return hashlib.sha256(names.encode()).hexdigest()[:12]


def _get_graph_size(graph: Graph) -> tuple[int, ...]:
    return int(graph.users), int(graph.items), int(graph.interactions.nnz)
