"""Converting a text file to UTF-8."""

import codecs
import logging

import pyarrow as pa
lazy from bs4 import UnicodeDammit

from arborec.datamodules.limits import check_load_memory
from arborec.datamodules.readers.files import InputFile
from arborec.datamodules.readers.formats import reject_other_formats
from arborec.errors import ArborecError

log = logging.getLogger("arborec")


def read_utf8(file: InputFile, encoding: str | None = None, memory_factor: float = 1) -> bytes:
    """Return the file's text in UTF-8, with Unix line endings and no byte order mark."""
    content = file.read_bytes(memory_factor)
    reject_other_formats(file, content)
    # UTF-8 is not converted, as one emoji makes a `str` take four bytes for every character.
    if codecs.lookup(encoding or "utf-8").name != "utf-8" or not _is_utf8(content):
        check_load_memory(str(file), text_bytes=2 * len(content))
        content = _decode_text(file, content, encoding).encode()
    if content.count(b"\0", 0, 100) > 2:  # A text cell can contain a single one.
        raise ArborecError(
            f"{file} contains NUL bytes, so it is binary, or UTF-16 without a byte order mark; "
            "export it as CSV in UTF-8, or pass --data.encoding utf-16-le"
        )
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _is_utf8(content: bytes) -> bool:
    offsets = pa.array([0, len(content)]).buffers()[1]
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _decode_text(file: InputFile, content: bytes, encoding: str | None) -> str:
    if encoding:
        return decode_strictly(file, content, encoding)
    if content in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""  # The library would log a failure to decode an empty file.
    decoded = UnicodeDammit(content, user_encodings=["windows-1252"])
    if not (detected := decoded.original_encoding or "utf-8").startswith("utf"):
        if not content.decode(errors="ignore").isascii():
            # The file has UTF-8 characters too, and `detected` would corrupt each of them.
            return decode_strictly(file, content, "utf-8")
        log.warning("Reading %s as %s; pass --data.encoding if that is wrong.", file, detected)
    return decoded.unicode_markup or ""


def decode_strictly(file: InputFile, content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ArborecError(
            f"{file}, line {line_number}: byte {error.object[error.start]:#04x} is not valid "
            f"{encoding}; correct that line, or pass the file's encoding with --data.encoding"
        ) from None
