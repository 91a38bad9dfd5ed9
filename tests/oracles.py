"""Reference implementations of the methods' equations: dense, in float64, on all nodes.

An oracle reads a model's weights and options, and calls none of its code.
"""

import copy

import torch
import torch.nn.functional as F


def sample_deterministic_uniform(x):
    """Replace U(0, 1) by a function of each entry, which is the same for any subset of rows."""
    return (1 + torch.sin(20 * x.detach() + torch.arange(x.shape[1]))) / 2


def normalize_rows(x):
    return F.normalize(x, dim=1, eps=1e-12)


def compute_signed_noise(x, eps):
    return 0 if eps is None else eps * x.sign() * normalize_rows(sample_deterministic_uniform(x))


def apply_fourier_series(x, coefficients):
    a, b = coefficients.view(x.shape[1], 2, -1, x.shape[1]).unbind(1)
    angles = torch.arange(1, a.shape[1] + 1)[:, None] * x[:, None]
    equation = "nkc,okc->no"
    return torch.einsum(equation, angles.cos(), a) + torch.einsum(equation, angles.sin(), b)


def compute_info_nce(x, y, temperature):
    scores = normalize_rows(x) @ normalize_rows(y).T / temperature
    return scores.logsumexp(1) - scores.diagonal()


def compute_norm_penalty(x, *sides):
    return sum(x[side].norm() for side in sides) / len(sides[0])


def compute_squared_penalty(x, *sides):
    return sum(x[side].square().sum() for side in sides) / (2 * len(sides[0]))


def lift_to_hyperboloid(spatial):
    return torch.cat([(1 + spatial.square().sum(1, keepdim=True)).sqrt(), spatial], 1)


def compute_minkowski_product(x, y):
    return (x[..., 1:] * y[..., 1:]).sum(-1) - x[..., 0] * y[..., 0]


def exp_map_origin(v):
    norm = v.norm(dim=1, keepdim=True).clamp_min(1e-15)
    return lift_to_hyperboloid(norm.clamp_max(15).sinh() * v / norm)


def log_map_origin(x):
    return x[:, :1].acosh() * x[:, 1:] / x[:, 1:].norm(dim=1, keepdim=True)


def compute_squared_distance(x, y):
    return (-compute_minkowski_product(x, y)).clamp_min(1 + 1e-7).acosh().square().clamp_max(50)


def apply_riemannian_sgd(x, grad, momentum, lr, decay):
    """Take one step in ambient coordinates, and return the new point and momentum."""
    g = F.pad(grad, (1, 0)) + decay * x
    g[:, 0] *= -1
    momentum = 0.95 * momentum + g + compute_minkowski_product(x, g)[:, None] * x
    v = -lr * momentum
    r = compute_minkowski_product(v, v).clamp_min(1e-7).sqrt()[:, None]
    new_point = lift_to_hyperboloid((r.cosh() * x + r.sinh() * v / r)[:, 1:])
    momentum = momentum + (
        compute_minkowski_product(new_point, momentum)
        / (1 - compute_minkowski_product(x, new_point))
    )[:, None] * (x + new_point)
    momentum[:, 0] = (new_point[:, 1:] * momentum[:, 1:]).sum(1) / new_point[:, 0]
    return new_point, momentum


def build_adjacency(graph):
    r = torch.from_numpy(graph.interactions.toarray()).double()
    a = r.new_zeros(graph.nodes, graph.nodes)
    a[: graph.users, graph.users :], a[graph.users :, : graph.users] = r, r.T
    return a


def compute_ntcf_depth(a, layer_count, tau, max_depth):
    degree = a.sum(1)
    neighbour_degree = a @ degree / degree.clamp_min(1)
    kappa = (neighbour_degree - degree) / (neighbour_degree + degree + 1e-8)
    return (layer_count + (kappa < -tau).long() - (kappa > tau).long()).clamp(1, max_depth)


class Oracle:
    def __init__(self, model, config):
        self.model, self.config, self.backbone = model, config, model.backbone
        self.name, self.ssl = config["backbone"], config["ssl"]
        self.user_count = self.backbone.graph.users
        self.a = build_adjacency(self.backbone.graph)
        self.degree = self.a.sum(1)
        self.hyperbolic = self.name in ("hgcf", "hrcf")
        self.weighted = self.name == "ngcf" or config.get("backbone.layer") == "ngcf"
        self.concat = self.name in ("ngcf", "fkan") or config.get("backbone.pooling") == "concat"
        self.depth = torch.full((len(self.a),), config.get("backbone.layers", 0))
        if self.name == "ntcf":
            options = (config[f"backbone.{name}"] for name in ("layers", "tau", "max_depth"))
            self.depth = compute_ntcf_depth(self.a, *options)

    def normalize_adjacency(self, a):
        if self.hyperbolic:
            return (a + torch.eye(len(a))) / (self.degree + 1)[:, None]
        if self.name == "lightgcnpp":
            alpha, beta = (self.config[f"backbone.{name}"] for name in ("alpha", "beta"))
            degree = self.degree.clamp_min(1)
            return a / degree[:, None] ** alpha / degree**beta
        scale = torch.where(self.degree > 0, self.degree**-0.5, 0)
        return scale[:, None] * a * scale

    def compute_layer(self, layer_index, e, a, eps=None):
        out = s = self.normalize_adjacency(a) @ (
            normalize_rows(e) if self.name == "lightgcnpp" else e
        )
        if self.weighted or self.name == "fkan":
            w = self.backbone.layers[layer_index - 1]
            p = self.config["backbone.dropout"] * self.backbone.training
            if self.name == "fkan":
                mixed = e + s + apply_fourier_series(s * e, w.coefficients)
            else:
                mixed = (s + e) @ w.w1 + w.b1 + (s * e) @ w.w2 + w.b2
            out = normalize_rows(
                F.leaky_relu(mixed, 0.2) * (sample_deterministic_uniform(mixed) >= p) / (1 - p)
            )
        out = out + compute_signed_noise(out, eps)
        return torch.where(self.depth[:, None] >= layer_index, out, self.get_initial_embeddings())

    def propagate_impgcn(self, eps=None):
        """Return the layers, and the input that each one multiplied by Â."""
        e = self.get_initial_embeddings()
        a = self.normalize_adjacency(self.a)
        (w1, b1, w2, b2) = self.backbone.grouping
        hidden = F.leaky_relu((e + a @ e) @ w1.T + b1, 0.2)
        if self.backbone.training:
            hidden = hidden * (sample_deterministic_uniform(hidden) >= 0.4) / 0.6
        group, group_count = (hidden @ w2.T + b2).argmax(1), self.config["backbone.groups"]
        is_item = torch.arange(len(e)) >= self.user_count
        states, layers, inputs = [e] * group_count, [e], [e]
        for _ in range(self.config["backbone.layers"]):
            noise = compute_signed_noise(a @ inputs[-1], eps)
            layers.append(a @ inputs[-1] + noise)
            increments = []
            for c, x in enumerate(states):
                in_subgraph = (group == c) | is_item
                noise_fraction = torch.where(is_item, e.new_tensor(1 / group_count), in_subgraph)
                increments.append(
                    (a * (in_subgraph[:, None] & in_subgraph)) @ x + noise_fraction[:, None] * noise
                )
            states = [x + s for x, s in zip(states, increments, strict=True)]
            inputs.append(sum(increments))
        return layers, inputs[:-1]

    def get_initial_embeddings(self):
        table = self.backbone.table
        return log_map_origin(lift_to_hyperboloid(table)) if self.hyperbolic else table

    def compute_layers(self, eps=None):
        if self.name == "impgcn":
            return self.propagate_impgcn(eps)[0]
        layers = [self.get_initial_embeddings()]
        for layer_index in range(1, self.depth.max() + 1):
            layers.append(self.compute_layer(layer_index, layers[-1], self.a, eps))
        return layers

    def pool_layers(self, layers):
        if self.concat:
            return torch.cat(layers, 1)
        stack = torch.stack(layers)
        if self.hyperbolic:
            z = stack[1:].sum(0)
            return z - z.mean(0) if self.name == "hrcf" else z
        if self.name == "lightgcnpp":
            gamma = self.config["backbone.gamma"]
            return gamma * stack[0] + (1 - gamma) * stack[1:].mean(0)
        if self.name == "lightgcn" and self.ssl in ("simgcl", "xsimgcl"):
            return stack[1:].mean(0)
        if self.name == "lightgcn" and self.ssl == "lightgcl":
            return stack.sum(0)
        depth_mask = torch.arange(len(stack))[:, None] <= self.depth
        return (stack * depth_mask[..., None]).sum(0) / (self.depth[:, None] + 1)

    def compute_scores(self, z):
        """Return the scores of all node pairs, shape (nodes, nodes)."""
        if self.hyperbolic:
            return -compute_squared_distance(exp_map_origin(z)[:, None], exp_map_origin(z)[None])
        return (
            normalize_rows(z) @ normalize_rows(z).T if self.config["loss"] == "softmax" else z @ z.T
        )

    def compute_main_loss(self, z, u, i, j):
        s = self.compute_scores(z)
        name = self.config["loss"] or ("margin" if self.hyperbolic else "bpr")
        if name == "bpr":
            return {name: F.softplus(s[u, j] - s[u, i]).mean()}
        if name == "margin":
            return {name: F.relu(s[u, j] - s[u, i] + self.config["loss.margin"]).mean()}
        s = s / self.config["loss.temperature"]
        candidates = j if self.config["loss.source"] == "uniform" else i
        shared_negatives = candidates[: self.config["loss.negatives"]]
        return {name: F.softplus(s[u][:, shared_negatives].logsumexp(1) - s[u, i]).mean()}

    def compute_penalty(self, e0, z, u, i, j):
        reg = self.config.get("backbone.reg", 0)
        if self.hyperbolic:
            return reg / (1e-6 + z[self.user_count :].square().sum(1).mean()).sqrt()
        if self.name in ("ngcf", "fkan"):
            return reg * compute_norm_penalty(z, u, i, j)
        if self.name == "lightgcn" and self.ssl in ("simgcl", "xsimgcl"):
            return reg * compute_norm_penalty(z, u, i)
        if self.name == "lightgcn" and self.ssl == "lightgcl":
            return self.config["ssl.decay"] * e0.square().sum()
        if self.name == "ntcf" or (self.name, self.ssl) == ("lightgcn", "nlgcl"):
            return reg * compute_norm_penalty(e0, u, i, j)
        return reg * compute_squared_penalty(e0, u, i, j)

    def compute_terms(self, batch):
        sides = batch.sides
        layers = self.compute_layers(self.config["ssl.eps"] if self.ssl == "xsimgcl" else None)
        z, terms = self.pool_layers(layers), {}
        if self.ssl != "none":
            contrasted = [side[: self.config.get("ssl.rows")] for side in sides]
            ssl_terms = getattr(self, f"compute_{self.ssl}_terms")(layers, z, *contrasted)
            terms = {name: self.config["ssl.weight"] * term for name, term in ssl_terms.items()}
        if self.config.get("ssl.alone") or (self.ssl == "directau" and not self.hyperbolic):
            return terms
        terms |= self.compute_main_loss(z, *sides)
        terms = {
            name: term * (len(batch) if self.hyperbolic else 1) for name, term in terms.items()
        }
        return terms | {"penalty": self.compute_penalty(layers[0], z, *sides)}

    def compute_distinct_info_nce(self, x, y, u, i):
        t = self.config["ssl.temperature"]
        return sum(
            compute_info_nce(x[nodes], y[nodes], t).mean() for nodes in (u.unique(), i.unique())
        )

    def compute_simgcl_terms(self, layers, z, u, i, j):
        passes = [self.compute_layers(self.config["ssl.eps"]) for _ in range(2)]
        views = [
            torch.cat(noisy[1:], 1) if self.concat else self.pool_layers(noisy) for noisy in passes
        ]
        return {"simgcl": self.compute_distinct_info_nce(*views, u, i)}

    def compute_sgl_terms(self, layers, z, u, i, j):
        views = []
        for edges in (self.model.objective.first, self.model.objective.second):
            subgraph_oracle = copy.copy(self)
            subgraph_oracle.a = build_adjacency(edges.build_graph())
            subgraph_oracle.degree = subgraph_oracle.a.sum(1)
            view_layers = subgraph_oracle.compute_layers()
            views.append(
                torch.cat(view_layers[1:], 1) if self.concat else self.pool_layers(view_layers)
            )
        return {"sgl": self.compute_distinct_info_nce(*views, u, i)}

    def compute_ncl_terms(self, layers, z, u, i, j):
        state, t, n = self.model.objective, self.config["ssl.temperature"], min(2, len(layers) - 1)
        s = normalize_rows(layers[n]) @ normalize_rows(layers[0]).T / t
        users, items = (
            (side.logsumexp(1) - s.diagonal()) * (self.depth >= n)
            for side in s.split([self.user_count, len(s) - self.user_count], 1)
        )
        prototypes = sum(
            F.cross_entropy(
                normalize_rows(layers[0][nodes]) @ normalize_rows(centroids).T / t,
                state.cluster_of[nodes],
                reduction="sum",
            )
            for nodes, centroids in zip((u, i), state.centroids, strict=True)
        )
        structure = users[u].sum() + 1.5 * items[i].sum()
        return {"ncl_structure": structure, "ncl_prototypes": 0.1 * prototypes}

    def compute_directau_terms(self, layers, z, u, i, j):
        x, row_count = normalize_rows(z), self.config["ssl.spread_rows"]

        def compute_uniformity(nodes):
            a, b = torch.triu_indices(len(nodes), len(nodes), 1)
            return (-2 * (x[nodes[a]] - x[nodes[b]]).square().sum(1)).exp().mean().log()

        uniformity = (compute_uniformity(u[:row_count]) + compute_uniformity(i[:row_count])) / 2
        return {"alignment": (x[u] - x[i]).square().sum(1).mean(), "uniformity": 2 * uniformity}

    def compute_xsimgcl_terms(self, layers, z, u, i, j):
        z = torch.stack(layers[1:]).mean(0) if self.concat else z
        return {
            "xsimgcl": self.compute_distinct_info_nce(z, layers[self.config["ssl.layer"]], u, i)
        }

    def compute_lightgcl_terms(self, layers, z, u, i, j):
        block = self.model.objective.user_factor @ self.model.objective.item_factor.T
        low_rank = torch.zeros_like(self.a)
        low_rank[: self.user_count, self.user_count :] = block
        low_rank[self.user_count :, : self.user_count] = block.T
        inputs = self.propagate_impgcn()[1] if self.name == "impgcn" else layers[:-1]
        g = self.pool_layers(
            [layers[0], *(self.compute_layer(n, e, low_rank) for n, e in enumerate(inputs, 1))]
        )
        as_published = self.name == "lightgcn"
        s = (g @ z.T if as_published else normalize_rows(g) @ normalize_rows(z).T) / self.config[
            "ssl.temperature"
        ]
        positive_scores = s.diagonal().clamp(-5, 5) if as_published else s.diagonal()
        users = s[:, : self.user_count].logsumexp(1) - positive_scores
        items = s[:, self.user_count :].logsumexp(1) - positive_scores
        return {"lightgcl": users[u].mean() + items[torch.cat([i, j])].mean()}

    def compute_nlgcl_terms(self, layers, z, u, i, j):
        def compute_side_loss(anchors, keys):
            return sum(
                compute_info_nce(
                    layers[n][anchors], layers[n - 1][keys], self.config["ssl.temperature"]
                )[self.depth[anchors] >= n].sum()
                for n in range(1, min(3, len(layers)))
            )

        return {
            "nlgcl_users": 0.6 * compute_side_loss(i, u),
            "nlgcl_items": 0.4 * compute_side_loss(u, i),
        }

    def compute_recdcl_terms(self, layers, z, u, i, j):
        heads, mu = self.model.objective, self.config["ssl.momentum"]

        def standardize(x):
            return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

        def apply_projector(x, f=heads.projector):
            for n in range(2):
                x = F.relu(standardize(x @ f.weights[n].T) * f.scales[n] + f.shifts[n])
            return standardize(x @ f.weights[2].T)

        x, y = z[u], z[i]
        left, right = apply_projector(normalize_rows(x)), apply_projector(normalize_rows(y))
        c, eye = left.T @ right / len(u), torch.eye(z.shape[1]).double()
        uibt = ((c - eye).square() * (eye + 0.01 * (1 - eye))).sum() / len(c)
        uuii = sum(((w.T @ w + 1e-7) ** 4).mean().log() for w in (left, right)) / 2
        t_u, t_i = ((mu * heads.history[n] + (1 - mu) * z[n]).detach() for n in (u, i))
        cosines = [
            F.cosine_similarity(heads.predictor(a), b).mean() for a, b in ((x, t_i), (y, t_u))
        ]
        return {
            "uibt": uibt,
            "uuii": 0.2 * uuii,
            "bcl": -self.config["ssl.beta"] * sum(cosines) / 2,
        }
