"""The run of a baseline that needs no training."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from arborec.baselines import Baseline
from arborec.baselines.closed_form import ClosedForm
from arborec.baselines.device import evaluate_scorer
from arborec.config.options import RunSettings, ScoringSettings, ValidationSettings
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.split import SPLIT_NAMES, Split
from arborec.errors import ArborecError
from arborec.serving.store import SavedModel
from arborec.training.results import Result


def check_closed_form(baseline: type[Baseline], options: dict[str, Any], split: Split) -> None:
    """Reject a class that is not a `ClosedForm`, and data that lacks a column it needs."""
    if not issubclass(baseline, ClosedForm):
        raise ArborecError(f"--baseline {baseline.__name__} must subclass ClosedForm or Trainable")
    baseline.from_split(split, SPLIT_NAMES[:1], **options)


def run_closed_form(
    baseline: type[ClosedForm],
    options: dict[str, Any],
    split: Split,
    validation: ValidationSettings,
    scoring: ScoringSettings,
    running: RunSettings,
    device: torch.device,
    save: Callable[[SavedModel, str], None],
) -> Result:
    """Search the `None` options on validation, refit if asked, test once, and save the model.

    `save` writes a model into the run directory, under the name `model` or `tested_model`.
    """
    monitored_scoring = scoring.include_monitor(validation.monitor)
    data = InteractionDataModule(split, valid_users=validation.valid_users)
    start_time, valid = perf_counter(), data.build_held_out("valid")
    method = baseline.from_split(split, data.fit_on, **options)
    best_options, scorer, _ = method.search_hyperparameters(valid, validation.monitor, device)
    del method
    valid_scores = evaluate_scorer(
        scorer, valid, monitored_scoring.k, monitored_scoring.metrics, device
    ).scores
    if running.refit:
        del scorer  # frees it before the next fit
        data = InteractionDataModule(split, fit_on=SPLIT_NAMES[:2])
        scorer = baseline.from_split(split, data.fit_on, **best_options).fit(device)

    fit_end_time, held_out = perf_counter(), data.build_held_out("test")
    test = evaluate_scorer(scorer, held_out, monitored_scoring.k, monitored_scoring.metrics, device)
    seconds = {"step": 0.0, "fit": fit_end_time - start_time, "test": perf_counter() - fit_end_time}
    save(
        SavedModel.from_split(split, data.fit_on, scorer),
        "tested_model" if running.final else "model",
    )
    if running.final:
        del scorer
        scorer = baseline.from_split(split, SPLIT_NAMES, **best_options).fit(device)
        save(SavedModel.from_split(split, SPLIT_NAMES, scorer), "model")
    flags = {f"baseline.{name}": best_options[name] for name in options if options[name] is None}
    selection = {"epochs": 0, "best_epoch": 0, "chosen": flags}
    return Result(selection, valid_scores, held_out, test, seconds)
