"""What an update needs of a run, whether `train`, `auto` or an earlier update wrote it."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from arborec.checkpoints import read_checkpoint
from arborec.config.registry import reject_code_in_directory
from arborec.config.run import RunConfig
from arborec.datamodules.catalogue import CATALOGUE
from arborec.datamodules.extend import reconstruct_history
from arborec.datamodules.history import read_history, write_history
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.files import require_empty_directory
from arborec.serving.buy_again import select_rule
from arborec.serving.model_directory import HEADER_FILE
from arborec.serving.store import SavedModel
from arborec.settings import Config, get_section
from arborec.studies.auto.blending import Weights, build_ensemble
from arborec.studies.auto.parts import Part, Store
from arborec.studies.auto.stages import FITS
from arborec.studies.auto.training import export_state
from arborec.training.run_directory import RunDirectory

RECORD = "update.json"
_FIT = "update"


@dataclass(frozen=True)
class State:
    split: Split
    data: Config
    """The `--data.X` options, as `X`."""
    parts: list[Part]
    weights: Weights
    """Each part's weight in the blend, by name."""
    has_counts: bool
    """As in `SavedModel`."""

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunDirectory(path)
        if not (path / "model" / HEADER_FILE).is_file():
            raise ArborecError(
                f"{path} is not a finished run with a model/, so it cannot be updated"
            )
        model, store = SavedModel.read(path), Store(path / "checkpoints")
        if (path / RECORD).exists():
            record = _required(folder, RECORD, "data", "weights")
            data, weights = record["data"], record["weights"]
            parts = [store.read(_FIT, name) for name in weights]
        else:
            flags, metrics = folder.read_config(), _required(folder, "metrics.json", "test")
            data = get_section(flags, "data")
            if flags["data"] in CATALOGUE and data.get("min_rating") is None:
                data["min_rating"] = CATALOGUE[flags["data"]].default_options.get("min_rating")
            if "parts" in metrics:
                weights = {name: p["weight"] for name, p in metrics["parts"].items() if p["weight"]}
                fit = next(name for name, rows in FITS.items() if rows == model.fitted_on)
                parts = [store.read(fit, name) for name in weights]
            else:
                parts = [_only_part(path, flags, metrics, model)]
                weights = {parts[0].name: 1.0}
        for part in parts:
            reject_code_in_directory(
                path, part.options if part.is_trained else {"baseline": part.name}
            )
        split = model.to_split()
        history = read_history(path) or reconstruct_history(split, data.get("where"))
        split = replace(split, history=history, buy_again_rule=select_rule(split))
        if split.item_names is None:  # The run rejected any column that `--data.name` gave.
            data["name"] = None
        return cls(split, data, parts, weights, model.has_counts)

    def write(self, path: Path, metrics: dict[str, Any]) -> None:
        """The record comes first and the model's header last, so a stopped update is known."""
        record = {"data": self.data, "weights": self.weights, **metrics}
        RunDirectory(path).write_text(RECORD, json.dumps(record, indent=2) + "\n")
        for leftover in ("checkpoints", "model"):
            shutil.rmtree(path / leftover, ignore_errors=True)
        for part in self.parts:
            Store(path / "checkpoints").write(_FIT, part)
        write_history(self.split.history, path)
        model = SavedModel.from_split(
            self.split, ("train",), build_ensemble(self.parts, self.weights)
        )
        replace(model, has_counts=self.has_counts).write(path / "model")


def require_free(out: Path) -> None:
    """A new or empty folder, or one where an update was stopped as it wrote."""
    if not (out / RECORD).exists() or (out / "model" / HEADER_FILE).exists():
        require_empty_directory(out, "choose another --out")


def _required(folder: RunDirectory, name: str, *keys: str) -> dict[str, Any]:
    found = folder.read_json(name)
    if not isinstance(found, dict) or not all(found.get(key) for key in keys):
        raise ArborecError(
            f"{folder.path / name} is missing or damaged, and an update needs it; "
            "restore it, or resume the run"
        )
    return found


def _only_part(path: Path, flags: Config, metrics: dict[str, Any], model: SavedModel) -> Part:
    """The model of a run of `train`."""
    config = RunConfig.parse(flags | metrics.get("chosen", {}))
    if not config.needs_training:
        baseline = config.components["baseline"]
        return Part(baseline.name, dict(vars(baseline.options)), model.scorer)
    file = path / "checkpoints" / f"{('best', 'refit', 'final')[len(model.fitted_on) - 1]}.ckpt"
    if not file.exists():
        raise ArborecError(f"{file} is missing; an update continues from the weights in it")
    weights = export_state(read_checkpoint(file)["state_dict"])
    parameters = {name.removeprefix("model."): array for name, array in weights.items()}
    users, epochs = model.fitted.shape[0], metrics["best_epoch"]
    return Part("trained", config.to_flags(), model.scorer, parameters, users, epochs)
