"""Option types and published settings shared by several methods."""

from typing import Annotated, Literal

from pydantic import Field

from arborec.settings import Config

Dim = Annotated[int, Field(ge=1, le=8192, description="embedding dimension")]
Layers = Annotated[int, Field(ge=1, le=64, description="number of propagation layers")]
Dropout = Annotated[float, Field(ge=0, lt=1, description="dropout probability of each layer")]
InitialBias = Annotated[float, Field(description="initial value of each layer's bias")]
LayerInit = Annotated[
    Literal["random", "identity"],
    Field(description="initialise layer weights as in the reference code, or to output E + ÂE"),
]
Reg = Annotated[float, Field(ge=0, description="weight of the regulariser")]
HyperbolicDim = Annotated[
    int, Field(ge=2, le=8192, description="embedding dimension, including the time coordinate")
]

# For papers that train for a fixed number of epochs.
NO_EARLY_STOPPING: Config = {"patience": None, "validate_every": 10}
