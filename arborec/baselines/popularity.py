"""The most popular items, for everyone (Cremonesi et al., RecSys 2010, call it TopPop).

https://doi.org/10.1145/1864708.1864721
"""

import numpy as np
import torch

from arborec.baselines.closed_form import ClosedForm
from arborec.serving.scorers import ItemScores


class Popularity(ClosedForm):
    """s_ui = d_i, the item's number of interactions."""

    def fit(self, device: torch.device | str = "cpu") -> ItemScores:
        return ItemScores(self.graph.degree[self.graph.users :].astype(np.float32))
