"""How a model's output vectors are compared."""

from arborec.geometry.euclidean import Cosine, Geometry
from arborec.geometry.lorentz import Lorentz

__all__ = ["Cosine", "Geometry", "Lorentz"]
