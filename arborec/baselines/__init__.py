"""Baseline recommenders that do not use a backbone."""

from arborec.baselines.base import Baseline
from arborec.baselines.chebycf import ChebyCF
from arborec.baselines.cml import CML
from arborec.baselines.ease import EASE
from arborec.baselines.hae import HAE
from arborec.baselines.hvae import HVAE
from arborec.baselines.itemknn import ItemKNN
from arborec.baselines.lrml import LRML
from arborec.baselines.neumf import NeuMF
from arborec.baselines.popularity import Popularity
from arborec.baselines.recent import Recent
from arborec.baselines.sml import SML
from arborec.baselines.transcf import TransCF
from arborec.baselines.ultragcn import UltraGCN
from arborec.baselines.vaecf import VAECF
from arborec.baselines.wrmf import WRMF

__all__ = [
    "CML",
    "EASE",
    "HAE",
    "HVAE",
    "LRML",
    "SML",
    "VAECF",
    "WRMF",
    "Baseline",
    "ChebyCF",
    "ItemKNN",
    "NeuMF",
    "Popularity",
    "Recent",
    "TransCF",
    "UltraGCN",
]
