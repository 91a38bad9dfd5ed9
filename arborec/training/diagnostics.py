"""Tables that show what a backbone's depth and geometry do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from arborec.curvature import compute_curvature
from arborec.files import write_atomically
from arborec.graph import Graph
from arborec.kernels.compiled import compile_parallel, prange
from arborec.model import Model

# The `wandb.plot` function that draws each file, from its first two columns.
CHART_TYPES = frozendict(curvature="bar", depth="bar", dirichlet_energy="line", radius="scatter")


def dirichlet_energy(graph: Graph, layer: np.ndarray) -> float:
    """Σ over edges of ‖E_u − E_i‖², edge by edge, as the expanded square would nearly cancel."""
    edges, by_user = graph.interactions, np.zeros(graph.users)
    _energies(edges.indptr, edges.indices, edges.data, *np.split(layer, [graph.users]), by_user)
    return float(by_user.sum())


@compile_parallel
def _energies(starts: Any, columns: Any, counts: Any, users: Any, items: Any, out: Any) -> None:
    for user in prange(len(users)):
        for edge in range(starts[user], starts[user + 1]):
            own, other, squares = users[user], items[columns[edge]], users.dtype.type(0)
            for c in range(len(own)):
                squares += (own[c] - other[c]) ** 2
            out[user] += counts[edge] * squares


def charts(model: Model) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    backbone, graph, view = model.backbone, model.backbone.graph, model.compute_eval_view()
    counts, edges = np.histogram(compute_curvature(graph.interactions), bins=20, range=(-1, 1))
    yield "curvature", {"curvature_from": edges[:-1].round(1), "nodes": counts}
    depths, counts = np.unique(backbone.depth, return_counts=True)
    yield "depth", {"depth": depths, "nodes": counts}
    energy = np.array(
        [dirichlet_energy(graph, e.detach().cpu().float().numpy()) for e in view.source.layers]
    )
    yield "dirichlet_energy", {"layer": np.arange(len(energy)), "energy": energy}
    if backbone.geometry.curved:
        # A tangent vector's length is its point's distance from the origin.
        radius = view.output.values[graph.users :].norm(dim=1).cpu().numpy()
        degrees, group, counts = np.unique(
            graph.degree[graph.users :], return_inverse=True, return_counts=True
        )
        mean = np.bincount(group, radius) / counts
        columns = {"item_degree": degrees, "distance_from_origin": mean, "items": counts}
        yield "radius", columns


def write_diagnostics(model: Model, folder: Path) -> None:
    """Write each of the model's charts as a CSV file."""
    folder.mkdir(exist_ok=True)
    for name, columns in charts(model):
        rows, header = np.column_stack(list(columns.values())), ",".join(columns)
        with write_atomically(folder / f"{name}.csv") as path, path.open("w") as stream:
            np.savetxt(stream, rows, "%.9g", ",", header=header, comments="")
