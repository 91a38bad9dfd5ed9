"""Fitting one part again on a split that has grown."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from arborec.callbacks.divergence import StopOnDivergence
from arborec.callbacks.progress import ProgressReport
from arborec.config import registry as registry
from arborec.config.run import RunConfig, format_method_name
from arborec.datamodules.split import Split
from arborec.model import Model
from arborec.schedule import LRSchedule
from arborec.studies.auto.parts import Part
from arborec.studies.auto.training import continue_from, export_state, get_embedding_table
from arborec.training.build import build_module_and_data
from arborec.training.devices import Devices

log = logging.getLogger("arborec")

# An update trains for this share of the epochs that the first fit needed.
EPOCH_SHARE = 0.2
# These suited the machines of the first fit. An update runs on one device, here.
_OF_THE_MACHINE = ("accelerator", "num_nodes", "strategy")


def refit(
    part: Part, split: Split, folder: Path, trainer_options: dict[str, Any], epochs: int | None
) -> Part:
    """A closed form is solved with its chosen options, and a trained model goes on training."""
    if part.is_trained:
        epochs = epochs or math.ceil(EPOCH_SHARE * part.epochs)
        return _continued(part, split, folder, trainer_options, epochs)
    log.info("Solving %s", part.name)
    method = registry.find_component_class("baseline", part.name).from_split(
        split, ("train",), **part.options
    )
    device = Devices(1, trainer_options).device
    method.check_graph_size(method.graph)
    method.check_device_memory(method.graph, device)
    return replace(part, scorer=method.fit(device))


def _continued(
    part: Part, split: Split, folder: Path, trainer_options: dict[str, Any], epochs: int
) -> Part:
    """On all rows, so that nothing is forgotten, as the learning rate falls linearly to zero."""
    config = RunConfig.parse(part.options | {"anneal": True})
    # With the same seed, every update would draw the batches and negatives of the one before.
    config = RunConfig.parse(config.to_flags() | {"seed": (config.running.seed + 1) % 2**32})
    module, data = build_module_and_data(config, split)
    assert isinstance(module.model, Model)
    continue_from(part, module.model)
    start_from_neighbours(module.model, part)
    module.lr_schedule = LRSchedule(flat_until=0, falls_until=epochs)
    options = {name: v for name, v in config.trainer.items() if name not in _OF_THE_MACHINE}
    callbacks = [StopOnDivergence(), ProgressReport(format_method_name(part.options))]
    trainer = Devices(1, options | trainer_options).create_trainer(
        callbacks, max_epochs=epochs, limit_val_batches=0, default_root_dir=folder
    )
    trainer.fit(module, datamodule=data)
    return replace(
        part,
        options=config.to_flags(),
        scorer=module.saved_model().scorer,
        parameters=export_state(module.model.state_dict()),
        users=data.graph.users,
    )


@torch.no_grad()
def start_from_neighbours(model: Model, earlier: Part) -> None:
    """Give each new node the mean embedding of its neighbours that were trained.

    A node that has none keeps its random start.
    """
    graph, table = model.backbone.graph, model.backbone.table
    old_users, old_items = np.split(get_embedding_table(earlier, model), [earlier.users])
    # The graph loses its last nodes if all their rows are cancelled.
    old_users, old_items = old_users[: graph.users], old_items[: graph.items]
    users, items = table.split([graph.users, graph.items])
    pairs, first_user, first_item = graph.interactions.sign(), len(old_users), len(old_items)
    for new, links, trained in (
        (users[first_user:], pairs[first_user:, :first_item], old_items),
        (items[first_item:], pairs[:first_user, first_item:].T, old_users),
    ):
        degree = torch.from_numpy(links.sum(axis=1))[:, None]
        new.copy_(torch.where(degree > 0, torch.from_numpy(links @ trained) / degree, new))
