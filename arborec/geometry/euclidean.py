"""The dot product and the cosine."""

from torch import Tensor

from arborec.kernels import Index, compute_pair_dots, logsumexp, unit


class Geometry:
    """The dot product. In every geometry, a user's query · an item's point gives the ranking."""

    name = "dot"
    curved = False

    def points(self, output: Tensor) -> Tensor:
        """The vectors that are scored, one for each row of a backbone's output."""
        return output

    def compute_queries(self, points: Tensor) -> Tensor:
        """Users' points, in the form whose inner product with items' points ranks them."""
        return points

    def score_pairs(self, points: Tensor, users: Index, items: Index) -> Tensor:
        """The training score of each pair of rows (users[n], items[n]) of `points`."""
        return compute_pair_dots(points, points, users, items)

    def compute_logsumexp(self, users: Tensor, items: Tensor, temperature: float) -> Tensor:
        """For each user's point, logsumexp(score / temperature) over the items' points."""
        return logsumexp(users, items / temperature)


class Cosine(Geometry):
    """The dot product of outputs that are scaled to length 1."""

    name = "cosine"

    def points(self, output: Tensor) -> Tensor:
        return unit(output)
