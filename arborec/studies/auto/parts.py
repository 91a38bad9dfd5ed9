"""A fitted part, and the files that let a resumed run skip fitting it again."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from arborec.config.options import MethodSettings, TrainingSettings
from arborec.errors import ArborecError
from arborec.files import write_atomically
from arborec.serving.packing import pack_value, unpack_value
from arborec.serving.scorers import Scorer
from arborec.settings import Config


@dataclass
class Part:
    name: str
    options: Config
    """All its settings: a closed form's keywords, or a trained model's flags."""
    scorer: Scorer
    parameters: dict[str, np.ndarray] = field(default_factory=dict)
    """A trained model's parameters and buffers, for a later fit to continue from."""
    users: int = 0
    """How many leading rows of a trained model's table are users."""
    epochs: float = 0.0
    """How long it trained to reach these weights."""
    missed_epochs: float = 0.0
    """The epochs that the clock cut from a training that was still improving."""
    refit_seconds: float = 0.0
    """About how long fitting it again on a little more data will take."""

    valid: float = 0.0
    """The monitored metric on validation."""
    valid_by_user: np.ndarray = field(default_factory=lambda: np.zeros(0))
    seconds_per_user: float = 0.0
    """How long scoring one user took."""
    seconds: float = 0.0
    """How long fitting and validating it took."""

    @property
    def is_trained(self) -> bool:
        return bool(self.parameters)

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in _packed(self)[1].values())

    def summary(self) -> dict[str, Any]:
        """For `metrics.json`."""
        length = {"epochs": round(self.epochs, 1)} if self.is_trained else {}
        options = {k: v for k, v in self.options.items() if _describes_a_fit(k) or not length}
        return {"valid": self.valid, "seconds": self.seconds, **length, "options": options}


def _describes_a_fit(flag: str) -> bool:
    """A trained part's other flags, such as the data's, are defaults that `auto` does not use."""
    return flag.partition(".")[0] in (*MethodSettings.model_fields, *TrainingSettings.model_fields)


@dataclass(frozen=True)
class Store:
    """A file for each finished fit of each part, and a checkpoint for a training under way."""

    folder: Path

    def checkpoint(self, fit: str, name: str) -> Path:
        return self.folder / f"{fit}-{name}.ckpt"

    def write(self, fit: str, part: Part) -> None:
        facts, arrays = _packed(part)
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        self.folder.mkdir(exist_ok=True)
        with write_atomically(self._file(fit, part.name)) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays, {"part": json.dumps(facts)}))
        self.checkpoint(fit, part.name).unlink(missing_ok=True)

    def has(self, fit: str, name: str) -> bool:
        return self._file(fit, name).exists()

    def read(self, fit: str, name: str) -> Part:
        file = self._file(fit, name)
        try:
            with safetensors.safe_open(file, "numpy") as stored:
                facts, arrays = json.loads(stored.metadata()["part"]), stored.get_tensors()
        except safetensors.SafetensorError, FileNotFoundError:
            raise ArborecError(
                f"{file} is missing or damaged; restore it, or start a new run"
            ) from None
        parameters = {key: arrays[f"parameters.{key}"] for key in facts.pop("parameters")}
        scorer, by_user = unpack_value(facts.pop("scorer"), arrays), arrays["valid_by_user"]
        return Part(**facts, scorer=scorer, parameters=parameters, valid_by_user=by_user)

    def discard(self, fit: str, name: str) -> None:
        self._file(fit, name).unlink(missing_ok=True)

    def _file(self, fit: str, name: str) -> Path:
        return self.folder / f"{fit}-{name}.safetensors"


def _packed(part: Part) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Plain values, and arrays by name."""
    facts: dict[str, Any] = vars(part) | {"parameters": list(part.parameters)}
    arrays = {f"parameters.{key}": array for key, array in part.parameters.items()}
    arrays["valid_by_user"] = facts.pop("valid_by_user")
    return facts | {"scorer": pack_value(part.scorer, "scorer", arrays)}, arrays
