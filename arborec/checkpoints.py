"""The settings and data in a checkpoint, which make it self-contained under `weights_only`.

Lightning's `hyper_parameters` name the components and their options, and the entry `arborec` has
the data. Format 1 had neither, and is migrated as it is read.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pytorch_lightning.plugins import TorchCheckpointIO
from scipy.sparse import csr_array

from arborec.config import registry
from arborec.config.flags import read_flags
from arborec.config.run import RunConfig
from arborec.datamodules.load import load_split
from arborec.datamodules.split import SPLIT_NAMES, Split
from arborec.errors import ArborecError
from arborec.files import normalize_path
from arborec.graph import Graph
from arborec.ids import ID_TYPE
from arborec.model import Model, Trainable
from arborec.serving.store import SavedModel
from arborec.settings import Config, get_default_options, get_section

FORMAT_VERSION = 2
_OBJECT_PLACEHOLDER = "<an object>"
Checkpoint = dict[str, Any]


def read_checkpoint(path: str | Path, map_location: Any = "cpu") -> Checkpoint:
    """Load only tensors and primitive values, so that reading runs no code."""
    try:
        # Lightning's loader treats `a::b` and any name that starts with `http` as a URL.
        if isinstance(path, str) and "://" in path:
            checkpoint = TorchCheckpointIO().load_checkpoint(path, map_location, weights_only=True)
        else:
            checkpoint = torch.load(normalize_path(path), map_location, weights_only=True)
    except FileNotFoundError:
        raise
    except OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError:
        checkpoint = {}
    if isinstance(checkpoint, dict) and checkpoint.get("arborec_format", 1) > FORMAT_VERSION:
        raise ArborecError(
            f"{path} has format {checkpoint['arborec_format']}, from a newer Arborec; "
            "upgrade Arborec to read it"
        )
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ArborecError(
            f"{path} is damaged, or is not an Arborec checkpoint; restore it, or train again"
        )
    return checkpoint


def get_model_flags(model: Trainable) -> Config:
    """Return the flags that rebuild `model`. A non-primitive option becomes a placeholder."""
    components_by_type: dict[str, Any] = {"baseline": model}
    if isinstance(model, Model):
        components_by_type = {
            "backbone": model.backbone,
            "ssl": model.objective,
            "loss": model.loss,
        }
    flags: Config = {}
    for component_type, component in components_by_type.items():
        flags[component_type] = registry.get_component_name(type(component))
        defaults = {
            k: v for k, v in get_default_options(type(component)).items() if _is_primitive(v)
        }
        for name, value in (defaults | component.constructor_options).items():
            value = value.item() if isinstance(value, np.generic) else value
            flags[f"{component_type}.{name}"] = (
                value if _is_primitive(value) else _OBJECT_PLACEHOLDER
            )
    return flags


def _is_primitive(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_primitive, value))
    return value is None or type(value) in (bool, int, float, str)


def rebuild_model(flags: Config, graph: Graph, path: str | Path) -> Trainable:
    """Build the model that a checkpoint's hyperparameters describe, with initial weights."""
    if object_options := [key for key, value in flags.items() if value == _OBJECT_PLACEHOLDER]:
        raise ArborecError(
            f"{path} cannot hold the option {object_options[0]}, which was an object; "
            "build the model again and pass it as model=..."
        )
    directory = _get_run_directory(path)
    if not Path.cwd().is_relative_to(directory.resolve()):  # Else the code is the user's own.
        registry.reject_code_in_directory(directory, flags)

    def build_component(component_type: str, base: Any) -> Any:
        options = get_section(flags, component_type)
        return registry.find_component_class(component_type, flags[component_type])(base, **options)

    if "baseline" in flags:
        return build_component("baseline", graph)
    backbone = build_component("backbone", graph)
    return Model(build_component("ssl", backbone), build_component("loss", backbone.geometry))


def pack_data(split: Split, fit_on: tuple[str, ...], graph: Graph | None) -> dict[str, Any]:
    """Return `split` as tensors, and `graph` too if it differs from the splits `fit_on`."""
    data: dict[str, Any] = {"split": _to_tensors(split.to_arrays()), "fit_on": fit_on}
    if graph is not None and not are_matrices_equal(
        matrix := graph.interactions, split.merge_splits(*fit_on)
    ):
        arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
        data |= {"graph": _to_tensors(arrays), "shape": (graph.users, graph.items)}
    return data


def unpack_data(data: dict[str, Any]) -> tuple[Split, tuple[str, ...], Graph]:
    split = Split.from_arrays({name: a.cpu().numpy() for name, a in data["split"].items()})
    interactions = split.merge_splits(*data["fit_on"])
    if "graph" in data:
        arrays = tuple(array.cpu().numpy() for array in data["graph"].values())
        interactions = csr_array(arrays, data["shape"])
    return split, tuple(data["fit_on"]), Graph(interactions)


def are_matrices_equal(first: csr_array, second: csr_array) -> bool:
    return first.shape == second.shape and not (first != second).nnz


def build_split_from_graph(graph: Graph) -> Split:
    """Return a split whose train matrix is all of `graph`, with the indices as ids."""
    user_ids, item_ids = (
        pa.array(np.arange(count)).cast(ID_TYPE) for count in (graph.users, graph.items)
    )
    empty = csr_array(graph.interactions.shape, dtype=np.float32)
    return Split(user_ids, item_ids, None, graph.interactions, empty, empty)


def get_unlogged_terms(checkpoint: Checkpoint) -> list[torch.Tensor]:
    """Return the loss terms of the current epoch's steps. In format 1, a callback stored them."""
    if "arborec" in checkpoint:
        return checkpoint["arborec"]["terms"]
    return checkpoint.get("callbacks", {}).get("History", {}).get("terms", [])


def migrate_format_1(checkpoint: Checkpoint, path: str | Path) -> Checkpoint:
    """Add the settings and the data, which format 1 stored only in the run directory."""
    directory = _get_run_directory(path)
    if not ((directory / "config.yaml").is_file() and (directory / "model").is_dir()):
        raise ArborecError(
            f"{path} has format 1, which holds neither the settings nor the graph; load it from "
            "its finished run's directory, or pass model=..."
        )
    split = SavedModel.read(directory).to_split()
    config = RunConfig.parse(read_flags(directory / "config.yaml"))
    if config.data.keep_repeats:  # `model/` does not count repeats, and the graph needs them
        fingerprint_path = directory / "split.fingerprint"
        fingerprint = fingerprint_path.read_text() if fingerprint_path.exists() else None
        split = load_split(config.source.data, config.data, fingerprint)
    fit_on = SPLIT_NAMES[: {"refit": 2, "final": 3}.get(Path(path).stem, 1)]
    settings = config.to_flags() | {
        component_type: component.name for component_type, component in config.components.items()
    }
    data = {"data": pack_data(split, fit_on, None), "terms": get_unlogged_terms(checkpoint)}
    return checkpoint | {"hyper_parameters": settings | {"cutoffs": settings["k"]}, "arborec": data}


def _get_run_directory(path: str | Path) -> Path:
    parent = normalize_path(path).parent
    return parent.parent if parent.name == "checkpoints" else parent


def _to_tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """The tensors share the memory of those `arrays` that are writable and contiguous."""
    return {name: torch.from_numpy(np.require(a, None, ["C", "W"])) for name, a in arrays.items()}
