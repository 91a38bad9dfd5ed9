"""The few hot primitives, and the only code that knows which device it runs on."""

from arborec.kernels.dense import full_precision, linear
from arborec.kernels.indexing import Index, find_distinct, gather_rows, straight_through, take
from arborec.kernels.logsumexp import logsumexp, sum_logsumexp
from arborec.kernels.mixing import mix_and_activate
from arborec.kernels.pairs import compute_pair_dots
from arborec.kernels.rows import compute_row_dots, compute_squared_norms, scale_by_norm, unit
from arborec.kernels.sparse import SparseOperator, spmm
from arborec.kernels.transfers import Constant, to_device, to_device_index

__all__ = [
    "Constant",
    "Index",
    "SparseOperator",
    "compute_pair_dots",
    "compute_row_dots",
    "compute_squared_norms",
    "find_distinct",
    "full_precision",
    "gather_rows",
    "linear",
    "logsumexp",
    "mix_and_activate",
    "scale_by_norm",
    "spmm",
    "straight_through",
    "sum_logsumexp",
    "take",
    "to_device",
    "to_device_index",
    "unit",
]
