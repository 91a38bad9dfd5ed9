"""Which parts suit a graph, and about what each will cost.

Everything here follows from the graph's size and density and from the machine's speed. The
constants were chosen on validation; docs/auto.md says on which data.
"""

from dataclasses import dataclass

import numpy as np

from arborec.baselines import EASE, WRMF, ChebyCF, ItemKNN, Popularity
from arborec.baselines.closed_form import ClosedForm
from arborec.baselines.neighbours import MAX_HISTORY_LENGTH
from arborec.baselines.search import MAX_VALIDATION_USERS
from arborec.config.run import format_method_name
from arborec.graph import Graph
from arborec.memory import get_host_memory_limit
from arborec.settings import Config
from arborec.studies.auto.clock import Speeds

REFIT_SHARE = 0.3
"""How long a trained part continues on more data, as a share of its first fit's length."""
_FEW_ITEMS = 5_000
_DENSE = 1e-3
_PLENTY = 450_000  # interactions
_LEAST_EPOCHS = 3
_WIDE_EPOCHS = 120


@dataclass(frozen=True)
class Candidate:
    name: str
    flags: Config
    """The options that are not left to a search or to the default recipe."""
    share: float
    """The most that it may take of the time that is free when its turn comes."""
    least_seconds: float
    """About how long the shortest useful fit takes."""
    refit_share: float
    """How long fitting it again takes, as a share of its first fit."""
    seconds_per_user: float
    """About how long scoring all items for one user takes."""


@dataclass(frozen=True)
class Solved(Candidate):
    method: type[ClosedForm]


@dataclass(frozen=True)
class Trained(Candidate):
    spectral_start: bool = False
    """Whether its table starts from the graph's singular vectors, and not from noise."""


def memory_allowance(graph: Graph) -> float:
    """Bytes. A large machine is not filled only because it is large."""
    return min(0.8 * get_host_memory_limit(), max(10e9, 1000 * graph.interactions.nnz))


def closed_forms(graph: Graph, speeds: Speeds, wrmf: bool = False) -> list[Solved]:
    """The cheapest first, so that there is a model however short the time is."""
    items, edges, valid_users = (
        graph.items,
        graph.interactions.nnz,
        min(graph.users, MAX_VALIDATION_USERS),
    )
    histories = np.minimum(graph.degree[: graph.users], MAX_HISTORY_LENGTH).astype(float)
    ranking, few_items = _ranking_seconds(graph, speeds), items <= _FEW_ITEMS

    # More neighbours would make the model of a large catalogue too large to serve.
    neighbours = {} if few_items else {"neighbours": 100}
    counting = 100 * speeds.sparse * np.square(histories).sum()

    rank = min(512, items)
    filtering = ranking + 8 * edges * speeds.sparse + rank * items * speeds.dense
    decomposing = 55 * edges * rank * speeds.sparse + 60 * items * rank**2 * speeds.dense
    searching = decomposing + 2 * valid_users * filtering

    forms = [
        Solved("popularity", {}, 1, 0, 0, ranking, Popularity),
        Solved("itemknn", neighbours, 0.1, counting, 1, ranking, ItemKNN),
        Solved("chebycf", {}, 0.2, searching, decomposing / searching, filtering, ChebyCF),
    ]
    if few_items or edges >= _DENSE * graph.users * items:
        summing = ranking + histories.mean() * items * speeds.sparse
        # With fewer trials than these, its settings would be a guess.
        trials = 4 * (items**3 * speeds.dense + valid_users * summing)
        forms.append(Solved("ease", {}, 0.6, trials, 0.25, summing, EASE))
    if wrmf:
        scoring = ranking + 64 * items * speeds.dense
        solving = 100 * 64 * (4 * edges * speeds.sparse + 32 * graph.nodes * speeds.dense)
        trials = 4 * (solving + valid_users * scoring)
        forms.append(Solved("wrmf", {}, 0.3, trials, 0.25, scoring, WRMF))
    return forms


def trained_models(graph: Graph, speeds: Speeds, seconds: float, fixed: Config) -> list[Trained]:
    """Models for about `seconds` of training in all, or the one whose flags are `fixed`.

    They differ in loss and geometry, because a blend gains from parts that miss different items.
    """

    def model(name: str, flags: Config, share: float, spectral_start: bool = False) -> Trained:
        width = flags.get("backbone.dim", 64)
        scoring = _ranking_seconds(graph, speeds) + width * graph.items * speeds.dense
        least = _LEAST_EPOCHS * _epoch_seconds(graph, speeds, width)
        return Trained(name, flags, share, least, REFIT_SHARE, scoring, spectral_start)

    if fixed:
        return [model(format_method_name(fixed), fixed, 1)]
    # A wider table gains only if it still gets its epochs.
    width = 128 if _WIDE_EPOCHS * _epoch_seconds(graph, speeds, 128) < seconds else 64
    bpr = {"backbone": "lightgcn", "backbone.dim": width}
    softmax = bpr | {"loss": "softmax", "sampler": "interactions", "epochs": 60}
    if graph.interactions.nnz > _PLENTY:  # enough to learn finer distinctions
        softmax |= {"backbone.layers": 2, "loss.temperature": 0.12, "lr": 0.03}
        return [
            model("lightgcn-softmax", softmax, 0.45, spectral_start=True),
            model("lightgcn", bpr | {"epochs": 400, "lr": 0.04}, 1, spectral_start=True),
        ]
    softmax |= {"loss.temperature": 0.2, "lr": 0.02}
    return [
        model("lightgcn-softmax", softmax, 0.55, spectral_start=True),
        model("hgcf", {"backbone": "hgcf", "backbone.layers": 4, "epochs": 40}, 0.65),
        model("lightgcn", bpr | {"epochs": 60}, 1, spectral_start=True),
    ]


def _epoch_seconds(graph: Graph, speeds: Speeds, width: int) -> float:
    """Of three linear layers in the default recipe: its products, and its passes over the table."""
    steps = min(max(graph.interactions.nnz / 40_000, 2), 8)
    return steps * width * speeds.sparse * (12 * graph.interactions.nnz + 100 * graph.nodes)


def _ranking_seconds(graph: Graph, speeds: Speeds) -> float:
    """For one user: a blend finds the part's best scores, scales them all and adds them."""
    return 3 * graph.items * speeds.ranking
