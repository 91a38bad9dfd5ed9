"""File formats: the suffixes of those that are read, and the signatures of those that are not."""

import re

from arborec.datamodules.readers.files import InputFile
from arborec.errors import ArborecError

_COMPRESSION_SUFFIX = r"(\.(gz|gzip|bz2|xz|zst|zstd|lz4|snappy))?$"
_FORMAT_SUFFIXES = frozendict(
    parquet="parquet|pq",
    feather="feather|arrow|ipc",
    orc="orc",
    json="json|jsonl|ndjson",
    workbook="xlsx|xlsm|xls|ods",
    npz="npz",
    pickle="pkl|pickle|joblib|pt|pth",
)
_CONVERT = "which Arborec does not read; export it as CSV or Parquet"
_EXTRACT = "which cannot be read here; extract it first"
_SIGNATURES = frozendict(
    {
        rb"PAR1\x15": "a Parquet file; give it the suffix .parquet",
        rb"ARROW1\x00": "a Feather file; give it the suffix .feather",
        rb"ORC[\x00-\x08\x0a-\x1f].{0,500}\x00": "an ORC file; give it the suffix .orc",
        rb"PK\x03\x04": "a zip archive or a workbook; extract it, or give it the suffix .xlsx",
        rb"\xd0\xcf\x11\xe0": "an Office file; if it is a workbook, give it the suffix .xls",
        rb".{257}ustar[\x00 ]": f"a tar archive, {_EXTRACT}",
        rb"7z\xbc\xaf": f"a 7z archive, {_EXTRACT}",
        rb"Rar!\x1a": f"a RAR archive, {_EXTRACT}",
        rb"\x1f[\x8b\x9d]|\xff\x06\x00\x00sNaPpY": f"a compressed stream, {_EXTRACT}",
        rb"SQLite format 3\x00": f"an SQLite database, {_CONVERT}",
        rb".{8}DUCK.\x00": f"a DuckDB database, {_CONVERT}",
        rb"\x89HDF": f"an HDF5 file, {_CONVERT}",
        rb"MATLAB \d\.\d MAT": f"a MATLAB file, {_CONVERT}",
        rb"\x93NUMPY": f"a NumPy .npy file, {_CONVERT}",
        rb"\x80[\x02-\x05]": f"a pickle, {_CONVERT}",
        rb"Obj\x01": f"an Avro file, {_CONVERT}",
        rb"X\n\x00\x00|RDX\d\n": f"an R data file, {_CONVERT}",
        rb"%PDF-": f"a PDF document, {_CONVERT}",
        rb"%%MatrixMarket": f"a Matrix Market file, {_CONVERT}",
        rb"(?i)(\s|%[^\n]*\n)*+@relation\s": f"an ARFF file, {_CONVERT}",
        rb"(?i)\s*<(\?xml|!doctype|html|table)\b": f"an XML or HTML document, {_CONVERT}",
        rb"version https://git-lfs": "a Git LFS pointer; fetch its content with `git lfs pull`",
    }
)
_SIGNATURE_BYTES = 1 << 16


def get_format(file: InputFile) -> str:
    """Return the format that the file's suffix denotes, or `text`."""
    for format_name, suffixes in _FORMAT_SUFFIXES.items():
        if re.search(rf"\.({suffixes}){_COMPRESSION_SUFFIX}", file.name, re.I):
            return format_name
    return "text"


def reject_other_formats(file: InputFile, content: bytes) -> None:
    """Raise an error that names the format if `content`, expected to be text, has another."""
    prefix = content[:_SIGNATURE_BYTES].removeprefix(b"\xef\xbb\xbf")
    for signature, description in _SIGNATURES.items():
        if re.match(signature, prefix, re.S):
            raise ArborecError(f"{file} is {description}")
