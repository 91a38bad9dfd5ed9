import numpy as np
import pytest

from arborec.baselines import EASE, WRMF, ChebyCF, ItemKNN, Popularity
from arborec.datamodules.load import load_split
from arborec.graph import Graph
from arborec.serving.scorers import Embeddings, Ensemble


@pytest.fixture(scope="module")
def split(clicks_csv):
    return load_split(clicks_csv)


@pytest.fixture(scope="module")
def scorers(split):
    graph = Graph(split.merge_splits("train"))
    users, _, items = np.linalg.svd(graph.interactions.toarray())
    members = {
        "embeddings": Embeddings("dot", users[:, :6], items[:6].T),
        "itemknn": ItemKNN(graph).fit(),
        "ease": EASE(graph).fit(),
        "chebycf": ChebyCF(graph, rank=6, square=-0.5).fit(),
        "popularity": Popularity(graph).fit(),
    }
    ensemble = Ensemble(list(members.values()), np.array([0.3, 0.1, 0.2, 0.39, 0.01]))
    return members | {"blend": ensemble, "wrmf": WRMF(graph, dim=6, alpha=4, l2=4).fit()}
