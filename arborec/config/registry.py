"""The component registry: backbones, objectives, losses and baselines, by name or import path."""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, Self

from arborec import backbones, baselines, losses, ssl
from arborec.errors import ArborecError
from arborec.settings import Config, Settings, build_settings_class

BASE_CLASSES: dict[str, type] = {
    "backbone": backbones.Backbone,
    "ssl": ssl.Objective,
    "loss": losses.Loss,
    "baseline": baselines.Baseline,
}


def _collect_built_in_classes(package: Any, base: type) -> dict[str, type]:
    exported = (getattr(package, name) for name in package.__all__)
    classes = [c for c in exported if isinstance(c, type) and issubclass(c, base) and c is not base]
    return {cls.__name__.lower(): cls for cls in classes if not inspect.isabstract(cls)}


BUILT_IN_CLASSES = {
    "backbone": _collect_built_in_classes(backbones, backbones.Backbone),
    "ssl": {"none": ssl.Objective} | _collect_built_in_classes(ssl, ssl.Objective),
    "loss": _collect_built_in_classes(losses, losses.Loss),
    "baseline": _collect_built_in_classes(baselines, baselines.Baseline),
}
# Classes that were passed as objects and have no import path, such as those local to a function.
_UNIMPORTABLE: dict[str, type] = {}


@dataclass(frozen=True)
class Component:
    """A component class with its validated options."""

    component_type: str
    """`backbone`, `ssl`, `loss` or `baseline`."""
    name: str
    cls: Any
    options: Settings

    @classmethod
    def parse(cls, component_type: str, name: str, options: Config) -> Self:
        component_class = find_component_class(component_type, name)
        return cls(
            component_type,
            name,
            component_class,
            build_settings_class(component_class).parse(options, f"{component_type}."),
        )

    def build(self, base: Any) -> Any:
        """Instantiate the class on `base`, which is a graph, a backbone or a geometry."""
        return self.cls(base, **vars(self.options))


def get_component_name(component_class: type) -> str:
    """Return a name that the registry resolves to exactly this class."""
    for classes in (*BUILT_IN_CLASSES.values(), _UNIMPORTABLE):
        for name, registered_class in classes.items():
            if registered_class is component_class:
                return name
    name = f"{component_class.__module__}.{component_class.__qualname__}"
    if (
        getattr(sys.modules.get(component_class.__module__), component_class.__qualname__, None)
        is not component_class
    ):
        while name in _UNIMPORTABLE or _is_redefined(name, component_class):
            name += "_"
        _UNIMPORTABLE[name] = component_class
    return name


def _is_redefined(name: str, component_class: type) -> bool:
    """Whether `name` now refers to another class, as after rerunning a notebook cell."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), attribute, component_class) is not component_class


def find_component_class(component_type: str, name: str) -> Any:
    """Return the built-in class called `name`, or import it if `name` is an import path."""
    if name.lower() in BUILT_IN_CLASSES[component_type]:
        return BUILT_IN_CLASSES[component_type][name.lower()]
    if "." not in name and ":" not in name:
        valid_names = ", ".join(sorted(BUILT_IN_CLASSES[component_type]))
        raise ArborecError(
            f"--{component_type} {name}: must be one of {valid_names}, or an import path"
        )
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)  # As `python -m` does, but after the installed packages.
    try:
        component_class = _UNIMPORTABLE.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ArborecError(
            f"--{component_type} {name}: cannot be imported ({error}); check the import path"
        ) from None
    base = BASE_CLASSES[component_type]
    if not (isinstance(component_class, type) and issubclass(component_class, base)):
        raise ArborecError(
            f"--{component_type} {name}: must be a subclass of {base.__name__}; "
            "derive the class from it, or name another"
        )
    return component_class


def reject_code_in_directory(directory: Path, flags: Config) -> None:
    """Reject `flags` that would import code from a run directory, which may be untrusted."""
    for component_type in BASE_CLASSES:
        name = str(flags.get(component_type) or "none")
        if name.lower() in BUILT_IN_CLASSES[component_type]:
            continue
        if any(path.is_relative_to(directory.resolve()) for path in _find_import_candidates(name)):
            raise ArborecError(
                f"{component_type} {name} is code inside {directory}, and Arborec never "
                "imports code from a run directory; if you trust it, move it elsewhere and "
                "correct its name"
            )


def _find_import_candidates(name: str) -> Iterator[Path]:
    """Yield each path that importing `name` could execute, without importing anything."""
    segments = name.replace(":", ".").split(".")
    for count in range(1, len(segments) + 1):
        if ".".join(segments[:count]) in sys.modules and count == len(segments) - 1:
            return  # Its module is already imported.
        for root in {*sys.path, ""}:
            package, module_name = Path(root, *segments[: count - 1]), segments[count - 1]
            if package.is_dir() and module_name.isidentifier():
                for path in (package / module_name, *package.glob(f"{module_name}.*")):
                    if path.is_dir() or inspect.getmodulename(path):
                        yield from (path.absolute(), path.resolve())


def compute_code_fingerprint(components: list[Component]) -> str:
    """Hash the source of user-defined classes. The result is empty for built-in components."""
    user_classes = [
        cls
        for component in components
        for cls in component.cls.__mro__
        if cls.__module__.partition(".")[0] not in ("arborec", "torch", *sys.stdlib_module_names)
    ]
    return (
        hashlib.sha256(b"".join(map(_read_class_source, user_classes))).hexdigest()[:16]
        if user_classes
        else ""
    )


def _read_class_source(cls: type) -> bytes:
    """Return the class's source file, or only its members if a script or notebook defines it."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and cls.__module__ != "__main__":
        return Path(file).read_bytes()
    members = {
        name: _get_bytecode(member.__code__) if inspect.isfunction(member) else member
        for name, member in vars(cls).items()
        if inspect.isfunction(member) or isinstance(member, bool | int | float | dict)
        if name != "__firstlineno__"
    }
    return repr(members).encode()


def _get_bytecode(code: CodeType) -> list[Any]:
    constants = [_get_bytecode(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return [code.co_code, code.co_names, constants]
