"""VAE-CF, or Mult-VAE (Liang et al., WWW 2018): https://arxiv.org/abs/1802.05814"""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from arborec import distributed
from arborec.backbones.options import Dim
from arborec.baselines.autoencoder import Autoencoder, InputDropout
from arborec.baselines.base import derive_batch_size
from arborec.graph import Graph
from arborec.kernels import sum_logsumexp, to_device
from arborec.serving.scorers import compute_degree_power
from arborec.settings import Config, Within


class VAECF(Autoencoder):
    """−Σ_i r_i log softmax(V z + b′)_i + β KL(N(μ, σ²) ‖ N(0, I)), with z ~ N(μ, σ²).

    [μ, log σ²] = W Dropout(r / ‖r‖) + b, and ranking uses z = μ. This is the paper's variant
    without hidden layers. The softmax is over all items. β is annealed per epoch, not per step.

    Args:
        graph: the training interactions.
        dim: the dimension of z.
        dropout: the dropout probability of the input interactions.
        beta: the final weight of the KL term.
        warmup: the number of epochs over which that weight rises from 0.

    Example:
        >>> compute_scores = VAECF(Graph(np.eye(3, 5)), dim=8).build_score_function()
        >>> compute_scores(np.array([0, 2])).shape  # (users, items)
        torch.Size([2, 5])
    """

    space = frozendict({"lr": Within(5), "beta": Within(5), "dropout": [0.3, 0.5, 0.7]})
    kl_weight: Tensor

    @classmethod
    def recipe(cls, graph: Graph) -> Config:
        """Use about 512 users per step, and 600 steps in total if that is 15 to 50 epochs."""
        steps_per_epoch = max(round(graph.users / 512), 8)
        epochs = min(max(600 // steps_per_epoch, 15), 50)
        return {
            "batch_size": derive_batch_size(graph, steps_per_epoch),
            "sampler": "users",
            "lr": 0.015,
            "epochs": epochs,
            "patience": 10,
            "validate_every": 2,
            "beta": 0.5,
        }

    def __init__(
        self,
        graph: Graph,
        *,
        dim: Dim = 64,
        dropout: InputDropout = 0.5,
        beta: Annotated[float, Field(ge=0, description="final weight of the KL term")] = 0.2,
        warmup: Annotated[int, Field(ge=1, description="epochs of KL annealing")] = 5,
    ) -> None:
        matrix = graph.interactions
        inputs = diags_array(compute_degree_power(matrix.power(2), axis=1, power=-0.5)) @ matrix
        super().__init__(graph, inputs.sorted_indices(), 2 * dim, dim, dropout)
        self.beta, self.warmup = beta, warmup
        # A buffer, so that it is restored when a run resumes mid-epoch.
        self.register_buffer("kl_weight", torch.tensor(float(beta)))

    def start_epoch(self, epoch: int) -> None:
        self.kl_weight.fill_(self.beta * min((epoch + 1) / self.warmup, 1))

    def compute_latent_mean(self, mean: Tensor) -> Tensor:
        """Return the deterministic z used for ranking."""
        return mean

    def sample_latent(self, mean: Tensor, log_variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return a sample of z, (users, dim), and each user's KL divergence from the prior."""
        std = (log_variance / 2).exp()
        divergence = (mean**2 + std**2 - 1 - log_variance).sum(dim=1) / 2
        return mean + std * torch.randn_like(mean), divergence

    def compute_queries(self, encoded: Tensor) -> Tensor:
        mean, _ = (encoded + self.bias).chunk(2, dim=1)
        return F.pad(self.compute_latent_mean(mean), (0, 1), value=1.0)

    def compute_terms(self, encoded: Tensor, targets: csr_array) -> dict[str, Tensor]:
        latent, divergence = self.sample_latent(*(encoded + self.bias).chunk(2, dim=1))
        queries = F.pad(latent, (0, 1), value=1.0)
        history_lengths = to_device(targets.sum(axis=1), latent)
        log_partition = distributed.mean(
            len(queries),
            lambda row_slice: sum_logsumexp(
                queries[row_slice], self.decoder, history_lengths[row_slice]
            ),
        )
        return {
            "likelihood": log_partition - self.sum_target_scores(queries, targets).mean(),
            "kl": self.kl_weight * divergence.mean(),
        }
