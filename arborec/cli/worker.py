"""A worker process that trains one run of a study, and terminates with its parent.

It takes the flags of `arborec train`. Its standard input is a pipe from the parent, which the
operating system closes however the parent exits.
"""

import os
import signal
import sys
import threading

from arborec.cli import main


def _terminate_on_pipe_close(pipe: int) -> None:
    os.read(pipe, 1)
    # The run then saves a checkpoint. On Windows, `os.kill` would bypass its handler.
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    # On Windows, loading a native library such as NumPy's hangs while a thread is blocked on
    # standard input. So the pipe moves to a private descriptor, and the null device replaces it.
    parent_pipe = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    threading.Thread(target=_terminate_on_pipe_close, args=[parent_pipe], daemon=True).start()
    sys.exit(main(["train", *sys.argv[1:]]))
