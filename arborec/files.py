"""Atomic writes and locks: a kill, a full disk or a second writer never leaves a partial file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
lazy import platform
lazy import uuid
lazy from tempfile import TemporaryDirectory

lazy import filelock

from arborec.errors import ArborecError

# Files that a killed writer can leave behind. A directory that has only these counts as empty.
_STALE_FILE_PATTERNS = (".*.partial", ".*.lock", ".*.writer")
# What `flock` reports on a network file system that has no lock service.
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP)


def normalize_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in a path that a user gave. Each entry point calls this once, on entry."""
    return Path(os.path.expanduser(path))  # noqa: PTH111, as Path.expanduser raises on `~unknown`


@contextmanager
def annotate_write_errors(path: Path | str) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, as that of a full disk does."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        advice = "check the free disk space and the quota for"
        raise OSError(error.errno, f"{error.strerror or error}; {advice}", str(path)) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a unique temporary path. On success, it is synced to disk and replaces `path`."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with annotate_write_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as stream:
                os.fsync(stream.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def hold_write_lock(target: Path) -> Iterator[None]:
    """Hold the write lock of a file or of an existing directory, or raise if it is held.

    The operating system releases the lock when its process ends, unless `flock` is unsupported.
    """
    is_directory = target.is_dir()
    directory, name = (target, "arborec") if is_directory else (target.parent, target.name)
    lock_file, owner_file = directory / f".{name}.lock", directory / f".{name}.writer"
    try:
        lock = _acquire_lock(lock_file)
    except filelock.Timeout as timeout:
        owner = "another process"
        with suppress(OSError):
            owner = owner_file.read_text("utf-8") or owner
        raise ArborecError(
            f"{target} is being written by {owner}; wait for it to end, or choose another path. "
            f"If that process was killed, delete the lock file {timeout.lock_file}"
        ) from None
    with lock:
        try:
            with annotate_write_errors(target):
                owner_file.write_text(f"process {os.getpid()} on {platform.node()}", "utf-8")
            if not is_directory:
                remove_temporary_files(directory, name)
            yield
        finally:
            for file in (owner_file, lock_file):
                with suppress(OSError):
                    file.unlink()


def _acquire_lock(lock_file: Path) -> filelock.AcquireReturnProxy:
    """Without `flock`, the lock is the existence of a file, which outlives a killed process."""
    try:
        return filelock.FileLock(lock_file).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
            raise
    # The failed attempt has created `lock_file`, so the soft lock needs another name.
    return filelock.SoftFileLock(lock_file.with_suffix(".soft.lock")).acquire(blocking=False)


def remove_temporary_files(directory: Path, file_name: str | None = None) -> None:
    """Delete the temporary files of killed writers, for `file_name` or for all files.

    The caller must hold the write lock.
    """
    name_pattern = "*" if file_name is None else escape(file_name)
    for temporary_path in directory.glob(f".{name_pattern}.{'[0-9a-f]' * 8}.partial"):
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if needed and hold its write lock. Remove it again if it stays empty."""
    if directory.exists() and not directory.is_dir():
        raise ArborecError(
            f"{directory} already exists and is not a directory; choose another path"
        )
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with hold_write_lock(directory):
            yield
    finally:
        for path in created_directories:
            with suppress(OSError):
                path.rmdir()


def require_empty_directory(
    directory: Path, advice: str = "choose a new or an empty directory"
) -> None:
    if directory.exists() and (
        not directory.is_dir()
        or any(not any(map(entry.match, _STALE_FILE_PATTERNS)) for entry in directory.iterdir())
    ):
        raise ArborecError(f"{directory} already exists; {advice}")


def require_new_file(path: Path) -> None:
    if path.exists():
        raise ArborecError(f"--out {path} already exists; choose a new file name")
    if not path.parent.is_dir():
        raise ArborecError(f"--out {path}: the directory {path.parent} does not exist; create it")


@contextmanager
def create_new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes the new file `path`, under its write lock."""
    require_new_file(path)
    with hold_write_lock(path):
        require_new_file(path)  # Another writer may have finished before the lock was acquired.
        with write_atomically(path) as temporary_path:
            yield temporary_path


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory. On success, its files move into the new or empty `directory`."""
    with lock_directory(directory), annotate_write_errors(directory):
        require_empty_directory(directory)
        with TemporaryDirectory(dir=directory, prefix=".", suffix=".partial") as staging_directory:
            yield Path(staging_directory)
            for file in list(Path(staging_directory).iterdir()):
                file.rename(directory / file.name)
