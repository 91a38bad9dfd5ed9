"""The margin loss, as HGCF uses it: https://dl.acm.org/doi/10.1145/3442381.3450101"""

from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from arborec.geometry import Geometry
from arborec.losses.base import Loss
from arborec.settings import Config


class Margin(Loss):
    """The hinge max(0, s_uj − s_ui + margin), for a user u, their item i and a negative j.

    Args:
        geometry: defines the score s.
        margin: the required score difference between a positive and its negative.

    Example:
        >>> Margin(Geometry(), margin=0.5).of_gap(torch.tensor([-2.0, 0.0]))
        tensor([0.0000, 0.5000])
    """

    def __init__(
        self,
        geometry: Geometry,
        *,
        margin: Annotated[float, Field(gt=0, description="required score difference")] = 0.1,
    ) -> None:
        super().__init__(geometry)
        self.margin = margin

    def of_gap(self, gap: Tensor) -> Tensor:
        return F.relu(gap + self.margin)

    def recipe(self, run: Config) -> Config:
        return {"margin": 0.5} if self.geometry.curved else {}
