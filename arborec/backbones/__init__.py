"""Graph encoders. Each is a plain `nn.Module`, built from a graph or a SciPy matrix."""

from arborec.backbones.base import Backbone
from arborec.backbones.fkan import FKAN
from arborec.backbones.hgcf import HGCF
from arborec.backbones.hrcf import HRCF
from arborec.backbones.impgcn import IMPGCN
from arborec.backbones.lightgcn import LightGCN
from arborec.backbones.lightgcnpp import LightGCNpp
from arborec.backbones.mf import MF
from arborec.backbones.ngcf import NGCF
from arborec.backbones.ntcf import NTCF
from arborec.backbones.view import View

__all__ = [
    "FKAN",
    "HGCF",
    "HRCF",
    "IMPGCN",
    "MF",
    "NGCF",
    "NTCF",
    "Backbone",
    "LightGCN",
    "LightGCNpp",
    "View",
]
