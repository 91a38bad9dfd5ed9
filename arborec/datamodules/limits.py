"""Size limits, which are checked before an input is parsed."""

from arborec.errors import ArborecError
from arborec.memory import get_host_memory_limit

MAX_ROWS = 2**31 - 1
MAX_ROW_BYTES = 16 << 20
ROW_LIMIT_DESCRIPTION = f"the limit of {MAX_ROW_BYTES >> 20} MiB per row"
MEMORY_PER_TEXT_BYTE = 3
MEMORY_PER_ROW = 100
# Querying the memory limit takes longer than loading a smaller input.
_MIN_CHECKED_BYTES = 10**6


def check_load_memory(source: str, row_count: float = 0, text_bytes: float = 0) -> None:
    """Raise `ArborecError` if `row_count` rows and `text_bytes` of text cannot be loaded."""
    required_bytes = row_count * MEMORY_PER_ROW + text_bytes * MEMORY_PER_TEXT_BYTE
    if row_count > MAX_ROWS:
        raise ArborecError(
            f"{source} has {row_count:,.0f} rows, and 32-bit indices allow {MAX_ROWS:,}; "
            "use fewer rows"
        )
    if required_bytes > _MIN_CHECKED_BYTES and required_bytes > (
        limit_bytes := get_host_memory_limit()
    ):
        raise ArborecError(
            f"{source}: loading needs an estimated {required_bytes / 1e9:,.1f} GB of memory, which "
            f"exceeds the limit ({limit_bytes / 1e9:,.1f} GB); use fewer rows or columns, "
            "or a machine with more memory"
        )
