"""Input files, on disk or in a zip or tar archive, and their decompression."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self
lazy import bz2
lazy import gzip
lazy import lzma
lazy import tarfile

import pyarrow as pa

from arborec.datamodules.limits import check_load_memory
from arborec.datamodules.readers.cells import format_printable
from arborec.errors import ArborecError

_CHUNK_BYTES = 1 << 24
_TAR_SUFFIX = r"\.(tar(\.\w+)?|tgz|tbz2?|txz)$"
# By magic number, because suffixes are unreliable: browsers decompress `.gz` downloads, and
# `.parquet.gzip` denotes Parquet's internal compression.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda stream: gzip.open(stream),  # noqa: SIM115
    rb"BZh\d1AY&SY": lambda stream: bz2.open(stream),  # noqa: SIM115
    rb"\xfd7zXZ\x00": lambda stream: lzma.open(stream),  # noqa: SIM115
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    rb"\x04\x22\x4d\x18": lambda stream: pa.CompressedInputStream(stream, "lz4"),
}
# Hidden files, Office lock files, Spark marker files and documentation.
_AUXILIARY_NAME = r"\.|~\$|_(success|(common_)?metadata|started|committed)|readme|licen[cs]e"


@dataclass(frozen=True)
class InputFile:
    """A file or an archive member. `size` and `open_raw` refer to its undecompressed bytes."""

    name: str
    size: int
    open_raw: Callable[[], Any]

    @classmethod
    def from_path(cls, path: Path, name: str | None = None) -> Self:
        name = name or path.name
        if path.is_file():
            return cls(name, path.stat().st_size, lambda: path.open("rb"))
        content = path.read_bytes()  # A pipe has no size, and can be read only once.
        return cls(name, len(content), lambda: io.BufferedReader(io.BytesIO(content)))

    def __str__(self) -> str:
        return format_printable(self.name)

    @property
    def base_name(self) -> str:
        return PurePosixPath(self.name).name

    @property
    def is_auxiliary(self) -> bool:
        """Whether the name is that of a file that accompanies data and contains none."""
        return bool(re.match(_AUXILIARY_NAME, self.base_name, re.I))

    @contextmanager
    def open_stream(self) -> Iterator[tuple[Any, Callable[[], float]]]:
        """Yield the decompressed stream, and a function that returns the fraction read so far.

        A compressed file does not state its decompressed size, so readers extrapolate it.
        """
        with self.open_raw() as raw:
            yield _decompress_stream(raw), lambda: max(raw.tell(), 1) / max(self.size, 1)

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """Yield the decompressed content for random access."""
        with self.open_raw() as raw:
            yield raw if _decompress_stream(raw) is raw else io.BytesIO(self.read_bytes())

    def read_bytes(self, memory_factor: float = 1) -> bytes:
        """Return the decompressed content, if text `memory_factor` times its size can be loaded."""
        content = io.BytesIO()
        with self.open_stream() as (stream, get_progress):
            while content.write(stream.read(_CHUNK_BYTES)):
                estimated_bytes = content.tell() / get_progress()
                check_load_memory(str(self), text_bytes=memory_factor * estimated_bytes)
        return content.getvalue()


def _decompress_stream(raw: Any) -> Any:
    prefix = raw.peek(16)
    for magic_number, decompress in _DECOMPRESSORS.items():
        if re.match(magic_number, prefix):
            return decompress(raw)
    return raw


def is_archive(path: Path) -> bool:
    return bool(re.search(rf"\.zip$|{_TAR_SUFFIX}", path.name, re.I))


@contextmanager
def open_archive(path: Path) -> Iterator[list[InputFile]]:
    """Yield the regular files of an archive. None is extracted, so no name reaches the disk."""
    with translate_read_errors(path):
        if path.suffix.lower() == ".zip":
            if not zipfile.is_zipfile(path):
                raise ArborecError(f"{path} is not a complete zip archive; copy or create it again")
            with zipfile.ZipFile(path) as archive:
                entries = (entry for entry in archive.infolist() if not entry.is_dir())
                yield [
                    InputFile(e.filename, e.file_size, partial(archive.open, e)) for e in entries
                ]
            return
        with tarfile.open(path) as tar:
            files = []
            for member in tar:
                # Listing decompresses each member, so the limit applies before advancing past it.
                check_load_memory(str(path), text_bytes=member.size)
                if member.isfile():
                    name = member.name.removeprefix("./")
                    files.append(InputFile(name, member.size, partial(tar.extractfile, member)))
            yield files


@contextmanager
def translate_read_errors(file: InputFile | Path) -> Iterator[None]:
    """Raise `ArborecError` for a file that is truncated, corrupt, locked or of another format."""
    try:
        yield
    except MemoryError:
        raise ArborecError(
            f"{file}: out of memory while loading; use fewer rows or columns, "
            "or a machine with more memory"
        ) from None
    except (
        OSError,
        EOFError,
        RuntimeError,
        lzma.LZMAError,
        pa.ArrowException,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ArborecError(
            f"cannot read {file}: {format_printable(str(error), 200)}; "
            "check that the file is complete and that its suffix matches its format"
        ) from None
