"""Console output that survives a broken pipe, as under `| head`."""

import os

from rich.console import Console


class PipeSafeConsole(Console):
    """Discards further output after a broken pipe, where Rich's `Console` would exit."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
