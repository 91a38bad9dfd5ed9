"""Bayesian personalised ranking (Rendle et al., 2009): https://arxiv.org/abs/1205.2618"""

import torch.nn.functional as F
from torch import Tensor

from arborec.losses.base import Loss


class BPR(Loss):
    """softplus(s_uj − s_ui), for a user u, their item i and a negative j.

    Args:
        geometry: gives the score s.

    Example:
        >>> from arborec.geometry import Geometry
        >>> BPR(Geometry()).of_gap(torch.tensor([-2.0, 0.0]))
        tensor([0.1269, 0.6931])
    """

    def of_gap(self, gap: Tensor) -> Tensor:
        return F.softplus(gap)
