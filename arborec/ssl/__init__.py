"""Self-supervised objectives. Each wraps any backbone, through the `Backbone` interface."""

from arborec.ssl.base import Objective
from arborec.ssl.directau import DirectAU
from arborec.ssl.edges import EdgeDropout
from arborec.ssl.lightgcl import LightGCL
from arborec.ssl.ncl import NCL
from arborec.ssl.nlgcl import NLGCL
from arborec.ssl.recdcl import RecDCL
from arborec.ssl.sgl import SGL
from arborec.ssl.simgcl import SimGCL
from arborec.ssl.xsimgcl import XSimGCL

__all__ = [
    "NCL",
    "NLGCL",
    "SGL",
    "DirectAU",
    "EdgeDropout",
    "LightGCL",
    "Objective",
    "RecDCL",
    "SimGCL",
    "XSimGCL",
]
