"""SIGTERM and Ctrl-C at any point of a command. This module does not import PyTorch.

During a fit, the `PeriodicCheckpoint` callback replaces these handlers, so that it can save first.
"""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from arborec.errors import Interrupted

log = logging.getLogger("arborec")

RERUN_HINT = "To continue, run the same command again."
_REDELIVERY_SECONDS = 0.05


@dataclass
class ResumeHint:
    """What to log on an interruption. A command changes it once it has a run directory."""

    text: str | Callable[[], str] = RERUN_HINT


class _Terminated(BaseException):
    """Like KeyboardInterrupt, it passes through the `except Exception` clauses of libraries."""


@contextmanager
def handle_interrupts() -> Iterator[ResumeHint]:
    """Raise `Interrupted` on SIGTERM, and log the innermost hint on any interruption."""
    hint, sigint_handler = ResumeHint(), signal.getsignal(signal.SIGINT)
    try:
        try:
            with _raise_on_sigterm():
                yield hint
        except _Terminated:
            raise Interrupted(signal.SIGTERM) from None
        except SystemExit as error:
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            # On Ctrl-C, Lightning ignores further SIGINTs and exits with status 1.
            signal.signal(signal.SIGINT, sigint_handler)
            raise Interrupted(signal.SIGINT) from None
    except (Interrupted, KeyboardInterrupt) as interruption:
        if not hasattr(interruption, "__notes__"):
            text = hint.text() if callable(hint.text) else hint.text
            log.warning("Stopped. %s", text)
            interruption.add_note(text)  # An enclosing handler then logs nothing.
        raise


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Install a SIGTERM handler, unless the caller has one. Lightning chains it to its own."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    previous_hook = sys.unraisablehook

    def raise_terminated(signal_number: int, frame: Any) -> None:
        raise _Terminated

    def redeliver_signal(unraisable: Any) -> None:
        """Python discards exceptions in finalizers and in ctypes callbacks, such as Numba's."""
        if unraisable.exc_type is _Terminated:
            threading.Timer(_REDELIVERY_SECONDS, signal.raise_signal, [signal.SIGTERM]).start()
        else:
            previous_hook(unraisable)

    try:
        sys.unraisablehook = redeliver_signal
        signal.signal(signal.SIGTERM, raise_terminated)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.unraisablehook = previous_hook
