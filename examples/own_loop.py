"""Use a backbone as an `nn.Module` in a custom self-supervised training loop."""

import scipy.sparse
import torch
import torch.nn.functional as F

from arborec.backbones import NTCF

interactions = scipy.sparse.random_array((300, 200), density=0.05) > 0  # users x items
edge_users, edge_items = (torch.tensor(side).long() for side in interactions.nonzero())

encoder = NTCF(interactions, dim=32)  # or NTCF(Graph.from_edge_index(edge_index, 300, 200))
optimizer = torch.optim.Adam(encoder.parameters(), lr=0.01)
losses = []
for _ in range(20):
    users, items = encoder()
    noisy_users, _ = encoder(noise=lambda layer: layer + 0.02 * torch.randn_like(layer))
    ranking_loss = F.cross_entropy(users[edge_users] @ items.T, edge_items)
    loss = ranking_loss + 0.1 * F.cross_entropy(users @ noisy_users.T, torch.arange(len(users)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
