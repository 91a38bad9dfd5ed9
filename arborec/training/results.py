"""What a run found, and the files that record it."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.numpy

from arborec.config.options import ScoringSettings
from arborec.evaluation.groups import compute_group_recalls
from arborec.evaluation.popularity import score_popularity
from arborec.evaluation.protocol import EvaluationResult, HeldOut
from arborec.files import write_atomically
from arborec.kernels.memory import release_freed_memory
from arborec.serving.cold_start import evaluate_cold_start
from arborec.serving.store import SavedModel
from arborec.training.run_directory import GROUP_SCORES_FILE, USER_SCORES_FILE, RunDirectory


def side_scores(
    folder: RunDirectory, held_out: HeldOut, scoring: ScoringSettings
) -> dict[str, Any]:
    """What a run reports beside its test: popularity's scores, and those of new users."""
    found: dict[str, Any] = {"popularity": score_popularity(held_out, scoring.k, scoring.metrics)}
    has_new_users = held_out.targets.shape[0] > held_out.fitted.shape[0]
    saved = [path for name in ("tested_model", "model") if (path := folder.path / name).exists()]
    if has_new_users and saved:
        release_freed_memory()
        new_users = evaluate_cold_start(SavedModel.read(saved[0]), scoring.k, scoring.metrics)
        found |= {"new_users": new_users._asdict()} if new_users else {}
    return found


@dataclass(frozen=True)
class Result:
    choices: dict[str, Any]
    """What validation chose, `best_epoch` at least."""
    valid: dict[str, float]
    held_out: HeldOut
    test: EvaluationResult
    seconds: dict[str, float]

    def write_details(self, folder: RunDirectory) -> None:
        """Each user's test scores, for paired tests, and recall by group."""
        by_user = {name: values.astype("float32") for name, values in self.test.user_scores.items()}
        with write_atomically(folder.path / USER_SCORES_FILE) as draft:
            draft.write_bytes(safetensors.numpy.save(by_user))
        groups = compute_group_recalls(self.held_out, self.test)
        folder.write_text(GROUP_SCORES_FILE, json.dumps(groups, indent=2) + "\n")
