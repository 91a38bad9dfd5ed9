"""A custom main loss with a learnable parameter and a recipe override.

arborec train --backbone lightgcn --loss examples.own_loss.ScaledBPR --loss.scale 2
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arborec.geometry import Geometry
from arborec.losses import Loss
from arborec.settings import Config


class ScaledBPR(Loss):
    """softplus(scale · (s_uj − s_ui)), where the scale is learnt."""

    def __init__(self, geometry: Geometry, *, scale: float = 1.0) -> None:
        super().__init__(geometry)
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def of_gap(self, gap: Tensor) -> Tensor:
        return F.softplus(self.log_scale.exp() * gap)

    def recipe(self, run: Config) -> Config:
        # A larger scale offsets the weight decay, so double the decay.
        return {"weight_decay": 2 * run["weight_decay"]}
