"""One run, for the command line and for Python alike."""

import itertools
import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from arborec import distributed
from arborec.config.registry import compute_code_fingerprint
from arborec.config.run import RunConfig
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.datamodules.split import Split, format_sizes
from arborec.errors import ArborecError, Interrupted
from arborec.files import lock_directory, require_empty_directory
from arborec.kernels.memory import keep_freed_memory
from arborec.serving.recommender import Recommender
from arborec.serving.store import SavedModel
from arborec.settings import Config
from arborec.training import slurm
from arborec.training.build import load_run_split, resolve_config
from arborec.training.closed_form import check_closed_form, run_closed_form
from arborec.training.devices import Devices, silence_lightning
from arborec.training.interrupts import handle_interrupts
from arborec.training.loggers import check_logger_options, chosen_logger, upload_results
from arborec.training.memory import translate_memory_errors
from arborec.training.request import collect_flags, find_changed_options, get_run_directory
from arborec.training.results import Result, side_scores
from arborec.training.run_directory import CODE, JOB, RunDirectory
from arborec.training.stages import Stages

log = logging.getLogger("arborec")

_IN_USE = "choose another --out, or continue that run with --resume"
# The folders of runs that only repeat rank 0's. They last as long as their process.
_SPARE_FOLDERS: list[TemporaryDirectory[str]] = []


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    """Every option under its flag's name, as in `config.yaml`."""
    metrics: dict[str, Any]
    """As in `metrics.json`."""
    rank: int = 0
    """Which of the run's processes this is."""

    @cached_property
    def recommender(self) -> Recommender:
        return Recommender.load(self.folder)


def train(
    data: Any = None,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Run:
    """Train, choose the epoch on validation, test once, and write a run folder.

    Keywords are the flags of `arborec train`, and `data` may also be a DataFrame or a SciPy
    matrix. A part is a name, a class, or a dict with its options, such as
    `backbone={"name": "ntcf", "layers": 2}`. `callbacks` are Lightning's, and `logger` may be a
    Lightning logger or a list of them.
    """
    started = perf_counter()
    with handle_interrupts() as hint, silence_lightning(), ExitStack() as held:
        held.enter_context(translate_memory_errors())
        folder, loggers = get_run_directory(config, out, resume), _take_loggers(options)
        flags, source = collect_flags(data, options, config, folder if resume else None)
        asked = RunConfig.parse(flags)
        check_logger_options(asked)
        devices = Devices(asked.running.devices, asked.trainer)
        if devices.is_redundant_process:
            _SPARE_FOLDERS.append(TemporaryDirectory())
            folder, resume = RunDirectory(Path(_SPARE_FOLDERS[-1].name)), None
            asked, loggers = RunConfig.parse(flags | {"logger": "csv"}), []
        if devices.rank or devices.is_redundant_process:
            log.setLevel(logging.ERROR)
        if folder and devices.rank == 0:
            held.enter_context(lock_directory(folder.path))
            if not (resume or _is_of_this_job(folder)):
                require_empty_directory(folder.path, _IN_USE)
        split = load_run_split(source, asked, folder)
        settings = _checked(asked, split, devices)
        if folder and folder.has_begun and devices.rank == 0:
            _check_continuation(folder, settings, split)

        devices.launch_processes()
        if devices.rank == 0:
            if folder is None:
                folder = _requeued(settings, split) or RunDirectory.first_free(settings.name)
                held.enter_context(lock_directory(folder.path))
            hint.text = partial(folder.format_resume_hint, "train")
            _begin(folder, settings, split)
        folder = devices.broadcast_object(folder)
        assert folder is not None
        with _handling_job_failures(folder, devices):
            metrics = _carry_out(settings, split, folder, devices, loggers, callbacks, started)
        metrics = devices.broadcast_object(metrics)
        devices.join_processes()
        return Run(folder.path, settings.to_flags(), metrics, devices.rank)


def _take_loggers(options: Config) -> list[Logger]:
    if isinstance(options.get("logger"), Logger):
        return [options.pop("logger")]
    return list(options.pop("logger")) if isinstance(options.get("logger"), list | tuple) else []


def _checked(asked: RunConfig, split: Split, devices: Devices) -> RunConfig:
    """With the recipe. What cannot be trained or scored is refused before anything is written."""
    data = InteractionDataModule(split)
    for part in ("valid", "test"):
        data.build_held_out(part)
    if not asked.needs_training:
        baseline = asked.components["baseline"]
        check_closed_form(baseline.cls, {**vars(baseline.options)}, split)
        baseline.cls.check_device_memory(data.graph, devices.device)
    return resolve_config(asked, data.graph, devices.device)


def _check_continuation(folder: RunDirectory, settings: RunConfig, split: Split) -> None:
    folder.check_data(split)
    if find_changed_options(folder.read_config(), settings.to_flags()):
        raise ArborecError(f"{folder.path} already exists; {_IN_USE}")
    if folder.has_other_code(compute_code_fingerprint(list(settings.components.values()))):
        log.warning(
            "The code of your own components has changed since %s started; "
            "restore it, or start a new run.",
            folder.path,
        )


def _is_of_this_job(folder: RunDirectory) -> bool:
    """Whether SLURM has requeued the job that began this run."""
    began_here = slurm.job_id() is not None and folder.read_text(JOB) == slurm.job_id()
    return began_here and (slurm.was_restarted() or folder.read_metrics() is None)


def _requeued(settings: RunConfig, split: Split) -> RunDirectory | None:
    for folder in itertools.takewhile(
        lambda f: f.path.exists(), RunDirectory.numbered(settings.name)
    ):
        if _is_of_this_job(folder) and not find_changed_options(
            folder.read_config(), settings.to_flags()
        ):
            folder.check_data(split)
            return folder
    return None


def _begin(folder: RunDirectory, settings: RunConfig, split: Split) -> None:
    code = compute_code_fingerprint(list(settings.components.values()))
    is_new = not folder.has_begun
    assert settings.provenance is not None
    folder.begin(settings.to_flags(), settings.provenance, split)
    if code and is_new:
        folder.write_text(CODE, code)
    if job := slurm.job_id():
        folder.write_text(JOB, job)
    announce(split, folder)


def announce(split: Split, folder: RunDirectory) -> None:
    """Say what the filters dropped, what is left, and where the run goes."""
    counts = split.get_sizes()
    for line in split.format_summary():
        log.info("%s", line)
    log.info("%s. Writing to %s", format_sizes(counts), folder.path)
    users, items = counts["users_not_in_train"], counts["items_not_in_train"]
    if users or items:
        log.info(
            f"Not in train: {users:,} user(s), left out; {items:,} item(s), counted as misses."
        )


@contextmanager
def _handling_job_failures(folder: RunDirectory, devices: Devices) -> Iterator[None]:
    """Report a lost peer process, and requeue the job on SLURM's warning signal."""
    try:
        yield
    except RuntimeError as error:
        if devices.world_size == 1 or not devices.is_connection_error(error):
            raise
        raise ArborecError(
            f"another process of this run has ended. {folder.format_resume_hint('train')}"
        ) from None
    except Interrupted as stop:
        if devices.rank == 0 and stop.signal == getattr(signal, "SIGUSR1", None):
            slurm.requeue()
        raise


def _carry_out(
    config: RunConfig,
    split: Split,
    folder: RunDirectory,
    devices: Devices,
    loggers: list[Logger],
    callbacks: Sequence[Callback],
    started: float,
) -> dict[str, Any]:
    keep_freed_memory()
    with ExitStack() as held:
        for logger in loggers:
            logger.log_hyperparams(config.to_flags())
        if devices.rank == 0:
            loggers = [*loggers, *held.enter_context(chosen_logger(config, folder))]
        stages = Stages(config, split, folder, devices, loggers, callbacks)
        result = stages.run() if config.needs_training else _solve(config, split, folder, devices)
        if devices.rank != 0:
            return {}
        result.write_details(folder)
        scoring = config.scoring.include_monitor(config.validation.monitor)
        metrics = {
            "data": split.get_sizes(),
            "fingerprint": split.fingerprint,
            **result.choices,
            "valid": result.valid,
            "test": result.test.scores,
            **side_scores(folder, result.held_out, scoring),
        }
        total_seconds = stages.resumed_seconds + perf_counter() - started
        metrics["seconds"] = result.seconds | {"total": total_seconds}
        folder.write_metrics(metrics)
        upload_results(metrics, loggers, config, folder)
    return metrics


def _solve(config: RunConfig, split: Split, folder: RunDirectory, devices: Devices) -> Result:
    def save(model: SavedModel, name: str) -> None:
        if devices.rank == 0:
            model.write(folder.path / name)

    part, groups = (
        config.components["baseline"],
        (config.validation, config.scoring, config.running),
    )
    with distributed.distribute_rows(devices.rank, devices.world_size):
        return run_closed_form(
            part.cls, {**vars(part.options)}, split, *groups, devices.device, save
        )
