"""Each part's weight, from validation alone."""

import logging
from collections.abc import Sequence

import numpy as np

from arborec.baselines.search import Validator
from arborec.evaluation.significance import compute_paired_p_value
from arborec.serving.scorers import Ensemble, Scorer
from arborec.settings import Config
from arborec.studies.auto.parts import Part

log = logging.getLogger("arborec")

Weights = dict[str, float]

_LADDER = [0.0, 0.12, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 3.0]
_CLOSE = 0.7  # a part with this share of the best one's score starts in the blend
# One-sided. Against popularity, the challenger is the luckiest of many settings and parts.
_LEVEL, _LEVEL_AGAINST_POPULARITY = 0.1, 0.01


def clearly_beats(challenger: np.ndarray, holder: Part) -> bool:
    """By a paired test on each user's score."""
    level = _LEVEL_AGAINST_POPULARITY if holder.name == "popularity" else _LEVEL
    is_ahead = challenger.mean() > holder.valid
    return is_ahead and compute_paired_p_value(challenger, holder.valid_by_user) / 2 < level


def best_part(parts: Sequence[Part]) -> Part:
    """The first part is popularity, which stands unless it is clearly beaten.

    The others chose their settings on these same users, so on few users they lead it by luck.
    """
    best = max(parts, key=lambda part: part.valid)
    return best if clearly_beats(best.valid_by_user, parts[0]) else parts[0]


def choose_weights(parts: Sequence[Part], validator: Validator) -> Weights:
    """The weights above zero, which sum to 1. A blend that is no clear gain gives way.

    Weights flatter the users that they were fitted on. So each half of the users judges the
    weights of the other half, and only then are weights fitted on all of them.
    """
    best, users = best_part(parts), len(validator.users)
    if len(parts) == 1 or users < 2:
        return {best.name: 1.0}
    start = {p.name: 1.0 if p is best else 0.5 * (p.valid >= _CLOSE * best.valid) for p in parts}
    fitted = validator.valid.fitted
    rankers = [
        Ensemble([part.scorer], [1]).build_score_function(fitted, validator.backend)
        for part in parts
    ]
    mixture = validator.build_mixture_evaluator(
        rankers, reference_weights=[weight + 0.05 for weight in start.values()]
    )

    def by_user(weights: Config) -> np.ndarray:
        return mixture(list(weights.values())) * any(weights.values())

    def fitted_on(chosen: np.ndarray) -> Weights:
        ladders = dict.fromkeys(start, _LADDER)
        return validator.run_coordinate_search(
            lambda weights: by_user(weights)[chosen].mean(), ladders, start
        )

    half = np.arange(users) % 2 == 0
    judged = np.where(half, by_user(fitted_on(~half)), by_user(fitted_on(half)))
    if not clearly_beats(judged, best):
        notice = (
            "The ensemble (%.4f) is not significantly better than %s (%.4f), which is used alone."
        )
        log.info(notice, judged.mean(), best.name, best.valid)
        return {best.name: 1.0}
    weights = fitted_on(np.ones(users, bool))
    return {name: weight / sum(weights.values()) for name, weight in weights.items() if weight}


def build_ensemble(parts: Sequence[Part], weights: Weights) -> Scorer:
    """A lone part is served as it is, so a trained one can still export its vectors."""
    if len(parts) == 1:
        return parts[0].scorer
    return Ensemble([part.scorer for part in parts], [weights[part.name] for part in parts])
