"""Each method's training step as its formulas read, in plain PyTorch on a CSR tensor.

They are here to be timed. Triples are drawn on the device, a negative is not checked against the
user's items, and HRCF steps with Adam; each of those is cheaper than what Arborec does.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arborec.curvature import compute_curvature, compute_depth_shift
from arborec.graph import Graph

WIDTH, LAYERS = 64, 3


def contrast(anchors: Tensor, keys: Tensor) -> Tensor:
    scores = F.normalize(anchors) @ F.normalize(keys).T / 0.2
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class LightGCN(nn.Module):
    def __init__(self, graph: Graph, width: int = WIDTH) -> None:
        super().__init__()
        self.graph = graph
        self.table = nn.Parameter(0.01 * torch.randn(graph.nodes, width))
        matrix = self.matrix().astype("float32")
        arrays = map(torch.tensor, (matrix.indptr, matrix.indices, matrix.data))
        with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
            self.operator = nn.Buffer(torch.sparse_csr_tensor(*arrays, matrix.shape))

    def matrix(self):
        return self.graph.build_operator(self.graph.get_symmetric_normalisation()).matrix

    def layers(self, eps: float = 0.0) -> list[Tensor]:
        layers = [self.table]
        for _ in range(LAYERS):
            layer = self.operator @ layers[-1]
            if eps:
                layer = layer + eps * layer.sign() * F.normalize(torch.rand_like(layer))
            layers.append(layer)
        return layers

    def bpr(self, z: Tensor, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        penalty = self.table[torch.cat([u, i, j])].square().mean()
        return F.softplus((z[u] * (z[j] - z[i])).sum(1)).mean() + 1e-4 * penalty

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return self.bpr(torch.stack(self.layers()).mean(0), u, i, j)


class NGCF(LightGCN):
    def __init__(self, graph: Graph, layers: int = LAYERS) -> None:
        super().__init__(graph)
        self.dense = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(layers))

    def layer(self, number: int, own: Tensor) -> Tensor:
        around = self.operator @ own
        mixed = self.dense[number](torch.cat([around + own, around * own], 1))
        return F.normalize(F.dropout(F.leaky_relu(mixed, 0.2), 0.1))

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        layers = [self.table]
        for number in range(len(self.dense)):
            layers.append(self.layer(number, layers[-1]))
        return self.bpr(torch.cat(layers, 1), u, i, j)


class NTCF(NGCF):
    def __init__(self, graph: Graph) -> None:
        depth = LAYERS + compute_depth_shift(compute_curvature(graph.interactions))
        super().__init__(graph, depth.max())
        self.depth = nn.Buffer(torch.tensor(depth)[:, None])

    def layer(self, number: int, own: Tensor) -> Tensor:
        return torch.where(self.depth > number, super().layer(number, own), self.table)


class SimGCL(LightGCN):
    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        z, first, second = (torch.stack(self.layers(eps)[1:]).mean(0) for eps in (0, 0.1, 0.1))
        terms = [contrast(first[nodes], second[nodes]) for nodes in (u.unique(), i.unique())]
        return self.bpr(z, u, i, j) + 0.5 * sum(terms)


class XSimGCL(LightGCN):
    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        layers = self.layers(0.2)
        z = torch.stack(layers[1:]).mean(0)
        terms = [contrast(z[nodes], layers[1][nodes]) for nodes in (u.unique(), i.unique())]
        return self.bpr(z, u, i, j) + 0.2 * sum(terms)


class NLGCL(LightGCN):
    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        layers = self.layers()
        terms = [
            contrast(layers[n + 1][a], layers[n][b]) for n in (0, 1) for a, b in ((u, i), (i, u))
        ]
        return self.bpr(torch.stack(layers).mean(0), u, i, j) + 0.1 * sum(terms)


class LightGCL(LightGCN):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.factors = nn.Buffer(0.01 * torch.randn(graph.nodes, 5))  # in place of the SVD's

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        layers, sizes = self.layers(), [self.graph.users, self.graph.items]
        z, other = sum(layers), self.table
        left, right = self.factors.split(sizes)
        for users, items in (layer.split(sizes) for layer in layers[:-1]):
            other = other + torch.cat([left @ (right.T @ items), right @ (left.T @ users)])
        loss = self.bpr(z, u, i, j)
        for nodes, keys in zip((u, torch.cat([i, j])), z.split(sizes), strict=True):
            queries = other[nodes] / 0.2
            matching = (queries * z[nodes]).sum(1).clamp(-5, 5)
            loss = loss + 0.2 * ((queries @ keys.T).logsumexp(1) - matching).mean()
        return loss


class RecDCL(LightGCN):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        parts = [(nn.Linear(WIDTH, WIDTH, False), nn.BatchNorm1d(WIDTH), nn.ReLU()) for _ in "123"]
        self.projector = nn.Sequential(*parts[0], *parts[1], *parts[2][:2])
        self.predictor = nn.Linear(WIDTH, WIDTH)
        self.history = nn.Buffer(torch.randn(graph.nodes, WIDTH))

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        nodes = torch.cat([u, i])
        outputs = torch.stack(self.layers()).mean(0)[nodes]
        a, b = (self.projector(F.normalize(side)) for side in outputs.chunk(2))
        correlation = a.T @ b / len(a)
        diagonal = correlation.diagonal()
        off_diagonal = correlation.square().sum() - diagonal.square().sum()
        redundancy = ((diagonal - 1).square().sum() + 0.01 * off_diagonal) / WIDTH
        uniformity = sum((w.T @ w + 1e-7).pow(4).mean().log() for w in (a, b))
        with torch.no_grad():
            targets = outputs.lerp(self.history[nodes], 0.3).roll(len(u), 0)
            self.history[nodes] = outputs
        bootstrap = -F.cosine_similarity(self.predictor(outputs), targets).mean()
        return redundancy + 0.1 * uniformity + 10 * bootstrap


class HRCF(LightGCN):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, 49)

    def matrix(self):
        return self.graph.build_operator(self.graph.get_self_loop_normalisation()).matrix

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        norm = self.table.norm(dim=1, keepdim=True)
        layers = [self.table * (norm.asinh() / norm)]
        for _ in range(7):
            layers.append(self.operator @ layers[-1])
        z = sum(layers[1:])
        z = z - z.mean(0)
        norm = z.norm(dim=1, keepdim=True).clamp(1e-12, 15)
        time, space = norm.cosh()[:, 0], z * (norm.sinh() / norm)
        inner = (time[u] * time[v] - (space[u] * space[v]).sum(1) for v in (i, j))
        near, far = (x.clamp_min(1 + 1e-6).acosh().square() for x in inner)
        penalty = 25 / z[self.graph.users :].square().sum(1).mean().sqrt()
        return F.relu(near - far + 0.15).sum() + penalty


def add_noise(layer: Tensor, eps: float) -> Tensor:
    return layer + eps * layer.sign() * F.normalize(torch.rand_like(layer)) if eps else layer


def contrast_views(first: Tensor, second: Tensor, u: Tensor, i: Tensor) -> Tensor:
    return sum(contrast(first[nodes], second[nodes]) for nodes in (u.unique(), i.unique()))


class ConcatenatedSimGCL:
    def concatenate(self, eps: float) -> Tensor:
        layers = [self.table]
        for number in range(len(self.dense)):
            layers.append(add_noise(self.layer(number, layers[-1]), eps))
        return torch.cat(layers[1:] if eps else layers, 1)

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        z, first, second = map(self.concatenate, (0, 0.1, 0.1))
        return self.bpr(z, u, i, j) + 0.5 * contrast_views(first, second, u, i)


class NGCFSimGCL(ConcatenatedSimGCL, NGCF):
    pass


class NTCFSimGCL(ConcatenatedSimGCL, NTCF):
    pass


class HRCFSimGCL(HRCF):
    def noisy_output(self) -> Tensor:
        norm = self.table.norm(dim=1, keepdim=True)
        layers = [self.table * (norm.asinh() / norm)]
        for _ in range(7):
            layers.append(add_noise(self.operator @ layers[-1], 0.1))
        z = sum(layers[1:])
        return z - z.mean(0)

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        term = contrast_views(self.noisy_output(), self.noisy_output(), u, i)
        return super().forward(u, i, j) + 0.5 * len(u) * term


class PyGLightGCN(nn.Module):
    """PyTorch Geometric's model, called as its own example calls it."""

    def __init__(self, graph: Graph) -> None:
        from torch_geometric.nn import LightGCN

        super().__init__()
        self.model = LightGCN(graph.nodes, WIDTH, LAYERS)
        self.edges = nn.Buffer(
            torch.tensor(
                np.stack(graph.build_operator(graph.get_symmetric_normalisation()).matrix.nonzero())
            ).long()
        )

    def forward(self, u: Tensor, i: Tensor, j: Tensor) -> Tensor:
        pairs = torch.stack([u.repeat(2), torch.cat([i, j])])
        positive, negative = self.model(self.edges, pairs).chunk(2)
        return self.model.recommendation_loss(positive, negative, node_id=pairs.unique())


def build_step_function(
    name: str, graph: Graph, batch_size: int, device: str
) -> Callable[[], Tensor]:
    """A function that takes one step with the class of that name, and gives its loss."""
    model = globals()[name](graph).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    users, items = (torch.tensor(side).long().to(device) for side in graph.interactions.nonzero())

    def step() -> Tensor:
        edges = torch.randint(len(users), (batch_size,), device=device)
        negatives = torch.randint(graph.users, graph.nodes, (batch_size,), device=device)
        loss = model(users[edges], graph.users + items[edges], negatives)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
