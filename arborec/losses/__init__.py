"""Main losses, and the terms that backbones and objectives build on."""

from arborec.losses.base import Loss
from arborec.losses.bpr import BPR
from arborec.losses.contrastive import in_batch_info_nce, info_nce
from arborec.losses.margin import Margin
from arborec.losses.penalties import compute_norm_penalty, compute_squared_penalty
from arborec.losses.softmax import Softmax

__all__ = [
    "BPR",
    "Loss",
    "Margin",
    "Softmax",
    "compute_norm_penalty",
    "compute_squared_penalty",
    "in_batch_info_nce",
    "info_nce",
]
