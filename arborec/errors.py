"""The exceptions that the command line shows as a message instead of a traceback."""

import importlib.util
from typing import Any


class _PicklableError(Exception):
    """Unpickles without calling `__init__`, so any subclass can return from a worker process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Exception.__new__, (type(self), *self.args), vars(self)


class ArborecError(_PicklableError):
    """An error that the user can fix. Its message names the cause and the fix."""


class Interrupted(_PicklableError):
    """Training saved its state and stopped on the signal with the number `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ArborecError(
            f"{purpose} needs {module}, which is not installed; "
            f"in Arborec's source directory, run: pip install '.[{extra}]'"
        )
