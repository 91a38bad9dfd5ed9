"""The files of a `model/` directory, which can be replaced while others read them.

A data file's name holds its checksum, so a new model's files never overwrite the old one's.
Replacing `model.json` is then the one step that switches from the old model to the new.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from arborec.errors import ArborecError
from arborec.files import lock_directory, remove_temporary_files, write_atomically

FORMAT_VERSION = 2
HEADER_FILE = "model.json"
DATA_FILES = ("arrays.safetensors", "users.arrow", "items.arrow")

Header = dict[str, Any]


def write_model_files(directory: Path, metadata: Header, contents: list[bytes]) -> None:
    """Write `contents` as `DATA_FILES`. Only the replaced model's own files are deleted."""
    checksums = dict(zip(DATA_FILES, map(zlib.crc32, contents), strict=True))
    header = {"arborec_format": FORMAT_VERSION, **metadata, "crc32": checksums}
    with lock_directory(directory):
        remove_temporary_files(directory)
        old_paths: list[Path] = []
        with suppress(OSError, ArborecError), translate_header_errors(directory):
            old_paths = _get_data_paths(
                directory, json.loads((directory / HEADER_FILE).read_bytes())
            )
        new_paths, text = _get_data_paths(directory, header), json.dumps(header, indent=2) + "\n"
        paths = [*new_paths, directory / HEADER_FILE]
        for path, content in zip(paths, [*contents, text.encode()], strict=True):
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
        for path in set(old_paths) - set(new_paths):
            with suppress(OSError):  # Windows cannot delete a file that a reader has open.
                path.unlink()


def read_model_files(directory: Path) -> tuple[Header, list[bytes]]:
    """Return the header and the data files of one model, even while it is being replaced."""
    while True:
        version = _get_header_version(directory)
        try:
            with translate_header_errors(directory):
                header = json.loads((directory / HEADER_FILE).read_bytes())
                if header["arborec_format"] > FORMAT_VERSION:
                    raise ArborecError(
                        f"{directory} has format {header['arborec_format']}, from a newer Arborec; "
                        "upgrade Arborec to read it"
                    )
                files = zip(_get_data_paths(directory, header), DATA_FILES, strict=True)
                return header, [_read_verified(path, header["crc32"][name]) for path, name in files]
        except ArborecError:
            if _get_header_version(directory) == version:
                raise


@contextmanager
def translate_header_errors(directory: Path) -> Iterator[None]:
    """Report a missing key or a wrong type in the header as an `ArborecError`."""
    try:
        yield
    except ValueError, KeyError, TypeError:
        raise ArborecError(
            f"{directory / HEADER_FILE} is damaged, or is not Arborec's; restore it, or train again"
        ) from None


def _get_data_paths(directory: Path, header: Header) -> list[Path]:
    if header["arborec_format"] == 1:
        return [directory / name for name in DATA_FILES]
    return [directory / name.replace(".", f"-{header['crc32'][name]:08x}.") for name in DATA_FILES]


def _get_header_version(directory: Path) -> tuple[int, int]:
    status = (directory / HEADER_FILE).stat()
    return status.st_ino, status.st_mtime_ns


def _read_verified(path: Path, crc32: int) -> bytes:
    with suppress(FileNotFoundError):
        if zlib.crc32(content := path.read_bytes()) == crc32:
            return content
    raise ArborecError(
        f"{path} is missing, truncated or from another model; copy the whole model directory again"
    )
