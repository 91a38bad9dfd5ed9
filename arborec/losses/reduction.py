"""The reductions of loss terms over a batch, and the scaling that each requires."""

from typing import Literal

from torch import Tensor

from arborec.geometry import Geometry

# `mean` and `sum` reduce over the batch's triples. A `global` term, such as a regulariser on the
# full embedding table, applies once per step.
Reduction = Literal["mean", "sum", "global"]


def scale_term(term: Tensor, reduction: Reduction, geometry: Geometry, batch_size: int) -> Tensor:
    """Return `term`, multiplied by `batch_size` in a curved geometry unless it is `global`.

    Riemannian SGD's learning rates assume a main loss that is summed over the batch. Every other
    term over triples is weighted relative to the main loss, so it gets the same factor.
    """
    return batch_size * term if geometry.curved and reduction != "global" else term


def compute_weight_factor(reduction: Reduction, row_count: int, tuned_row_count: int) -> float:
    """Return the factor that rescales a weight tuned on `tuned_row_count` to `row_count`."""
    return tuned_row_count / row_count if reduction == "sum" else 1.0
