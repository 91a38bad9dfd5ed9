"""Downloading catalogue files into the user's cache."""

import logging
import os
import sys
import time
import zipfile
from pathlib import Path

import filelock
import pooch

from arborec.datamodules.catalogue import RemoteFile
from arborec.errors import ArborecError
from arborec.files import normalize_path, remove_temporary_files, write_atomically

log = logging.getLogger("arborec")

RETRY_DELAYS_SECONDS = (1, 3, 9)
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


class _DownloadError(Exception):
    """A failure of the network or the server, as opposed to the local disk."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        super().__init__(message)
        self.is_transient = is_transient


def get_cache_directory() -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return normalize_path(os.environ.get("ARBOREC_CACHE") or cache_home / "arborec")


def fetch_files(data_set: str, remotes: tuple[RemoteFile, ...]) -> list[Path]:
    """Return the files' paths in the cache, downloading those that are missing.

    An existing file is never replaced.
    """
    remotes_by_path = {get_cache_directory() / data_set / remote.name: remote for remote in remotes}
    for path, remote in remotes_by_path.items():
        if path.exists():
            if not _verify_file(path, remote):
                log.warning(
                    "%s differs from the published file; delete it to download it again.", path
                )
        elif not remote.urls:
            raise ArborecError(
                f"{data_set} cannot be downloaded automatically; put the file at {path}. "
                + remote.manual_instructions
            )
        elif errors := _download_once(remote, path):
            lines = [
                f"could not download {remote.name} ({'; '.join(errors)}). Try again, or put",
                *(f"  {r.urls[0]} at {p}" for p, r in remotes_by_path.items() if not p.exists()),
                remote.manual_instructions,
            ]
            raise ArborecError("\n".join(lines).rstrip())
    return list(remotes_by_path)


def _download_once(remote: RemoteFile, path: Path) -> list[str]:
    """Download under a lock, so that concurrent processes share the file. Return any errors."""
    lock_path = path.parent.with_name(f".{path.parent.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_path)
        try:
            acquired = lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another process that downloads %s and holds %s.", path, lock_path)
            acquired = lock.acquire()
        with acquired:
            remove_temporary_files(path.parent)
            return [] if path.exists() else _download_with_retries(remote, path)
    except OSError as error:
        return [f"{error}; set ARBOREC_CACHE to a writable directory"]


def _download_with_retries(remote: RemoteFile, path: Path) -> list[str]:
    """Try each URL, and after each delay those that failed transiently. Return any errors."""
    errors: dict[str, _DownloadError] = {}
    urls = list(remote.urls)
    for delay in (0, *RETRY_DELAYS_SECONDS):
        if delay:
            log.warning(
                "Download of %s failed (%s); retrying in %g s.", path, errors[urls[0]], delay
            )
            time.sleep(delay)
        for url in urls:
            try:
                _download_file(url, remote, path)
                return []
            except _DownloadError as error:
                errors[url] = error
        if not (urls := [url for url in urls if errors[url].is_transient]):
            break
    return [str(error) for error in errors.values()]


def _download_file(url: str, remote: RemoteFile, path: Path) -> None:
    log.info("Downloading %s to %s", url, path)
    download = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 18)
    with write_atomically(path) as temporary_path:
        try:
            download(url, temporary_path, None)
        except OSError as error:
            if not hasattr(error, "response"):  # Only the exceptions of `requests` have it.
                raise
            is_transient = (
                error.response is None or error.response.status_code in _TRANSIENT_STATUS_CODES
            )
            raise _DownloadError(str(error), is_transient) from None
        if not _verify_file(temporary_path, remote):
            raise _DownloadError(f"the content of {url} differs from the published file")


def _verify_file(path: Path, remote: RemoteFile) -> bool:
    if remote.checksum is None:
        # A zip archive ends with its directory, and its members have their own checksums.
        return not remote.name.endswith(".zip") or zipfile.is_zipfile(path)
    algorithm, digest = remote.checksum.split(":")
    return bool(pooch.file_hash(path, algorithm) == digest)
