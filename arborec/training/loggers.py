"""Lightning's TensorBoard and W&B loggers, set up for a run's folder."""

import csv
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
lazy import wandb

from arborec.config.options import WandBSettings
from arborec.config.run import RunConfig
from arborec.errors import ArborecError, require_extra
from arborec.settings import Config
from arborec.training.diagnostics import CHART_TYPES
from arborec.training.run_directory import RunDirectory

log = logging.getLogger("arborec")


_MAX_ARTIFACT_NAME_LENGTH = 128


class _LocalTensorBoardLogger(TensorBoardLogger):
    """Its directory is a plain path. Lightning would parse it as a URL, and expand `$NAME`."""

    def __init__(self, directory: Path) -> None:
        super().__init__("", "", "", default_hp_metric=False)
        self._directory = directory.absolute()

    @property
    def log_dir(self) -> str:
        return str(self._directory)

    @property
    def save_dir(self) -> str:
        return str(self._directory.parent)

    @property
    def root_dir(self) -> str:
        return ""

    def save(self) -> None:
        """Write no `hparams.yaml`, as the run has `config.yaml`."""


def check_logger_options(config: RunConfig) -> None:
    """Reject what the chosen logger would, before the run writes anything."""
    if config.running.logger == "tensorboard":
        require_extra("tensorboard", "tensorboard", "--logger tensorboard")
    if config.running.logger == "wandb":
        try:
            wandb.Settings().update_from_env_vars(
                os.environ | {"WANDB_PROJECT": _get_project(config.wandb)}
            )
        except (wandb.Error, ValueError) as error:
            reason = " ".join(str(error).split())
            raise ArborecError(
                f"--logger wandb: {reason}; correct --wandb.project or the WANDB_* variable"
            ) from None


@contextmanager
def chosen_logger(config: RunConfig, folder: RunDirectory) -> Iterator[list[Logger]]:
    """The logger that `--logger` adds to the CSV file, if any. It serves all of a run's fits."""
    if config.running.logger == "wandb":
        names = {"name": f"{config.name}-seed{config.running.seed}", "group": config.name}
        with open_wandb_run(config.wandb, config.to_flags(), folder, **names) as run:
            yield [WandbLogger(experiment=run, save_dir=folder.path / "logs")]
    elif config.running.logger == "tensorboard":
        logger = _LocalTensorBoardLogger(folder.path / "logs/tensorboard")
        logger.log_hyperparams(config.to_flags())
        try:
            yield [logger]
        finally:
            logger.finalize("finished")
    else:
        yield []


def upload_results(
    metrics: dict[str, Any], loggers: list[Logger], config: RunConfig, folder: RunDirectory
) -> None:
    """Send a finished run's scores to each logger, and its charts and model to W&B."""
    epoch = metrics["best_epoch"]
    for logger in loggers:
        with warn_on_upload_error(folder):
            for prefix, split_name in (("test/", "test"), ("best/", "valid")):
                scores = {prefix + name: value for name, value in metrics[split_name].items()}
                logger.log_metrics(scores | {"epoch": epoch}, step=epoch)
            if isinstance(logger, WandbLogger):
                _upload_charts(logger.experiment, folder.path / "diagnostics")
                if config.wandb.artifact and (model := folder.path / "model").exists():
                    name = re.sub(r"[^\w.-]", "_", config.name, flags=re.ASCII)
                    artifact = wandb.Artifact(name[:_MAX_ARTIFACT_NAME_LENGTH], type="model")
                    artifact.add_dir(str(model.absolute()))
                    logger.experiment.log_artifact(artifact)
            logger.finalize("success")


@contextmanager
def warn_on_upload_error(folder: RunDirectory) -> Iterator[None]:
    """The results are on disk by now, so a logger's failure does not fail the command."""
    try:
        yield
    except Exception as error:
        log.warning(
            "The results are in %s, but uploading them failed (%s: %s). To retry, fix that and "
            "resume the run.",
            *(folder.path, type(error).__name__, error),
        )


def _upload_charts(run: Any, directory: Path) -> None:
    for name, chart_type in CHART_TYPES.items():
        if (path := directory / f"{name}.csv").exists():
            header, *rows = csv.reader(path.read_text("utf-8").splitlines())
            table = wandb.Table(columns=[*header], data=[[*map(float, row)] for row in rows])
            chart = getattr(wandb.plot, chart_type)(table, *header[:2], title=name)
            run.log({f"diagnostics/{name}": chart})


def _get_project(options: WandBSettings) -> str:
    return options.project or os.environ.get("WANDB_PROJECT", "arborec")


@contextmanager
def open_wandb_run(
    options: WandBSettings, flags: Config, folder: RunDirectory, name: str, group: str
) -> Iterator[Any]:
    """The run that the user has open, or one of our own that ends with this context."""
    if wandb.run is not None and options.join:
        wandb.run.config.update(flags, allow_val_change=True)
        yield wandb.run
        return
    run, exit_code = _start(options, flags, folder, name, group), 1
    try:
        yield run
        exit_code = 0
    finally:
        offline, files = run.offline, Path(run.dir).parent
        with warn_on_upload_error(folder):
            run.finish(exit_code=exit_code)
        if offline:
            notice = "W&B logged offline. To upload: wandb login, then wandb sync %s"
            log.warning(notice, shlex.quote(str(files)))


def _start(
    options: WandBSettings, flags: Config, folder: RunDirectory, name: str, group: str
) -> Any:
    (logs := folder.path / "logs").mkdir(exist_ok=True)
    settings, earlier_id = (
        wandb.Settings(silent=True, console="off"),
        folder.read_text("logs/wandb.id"),
    )
    try:
        mode: Any = (wandb.run or wandb.setup(settings)).settings.mode
        # While a run is open, `login` says no even to a user who is logged in.
        if mode == "online" and not (wandb.run or wandb.login(prompt=False, verify=False)):
            mode = "offline"
        run = wandb.init(
            project=_get_project(options),
            name=options.name or name,
            group=options.group or group,
            config=flags,
            dir=logs.resolve(),
            id=earlier_id,
            # Offline too, or syncing a resumed run's second part would erase its first.
            resume="allow" if earlier_id else None,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )
    except wandb.Error as error:
        raise ArborecError(
            f"W&B could not start ({error}); fix that, or pass --logger csv. "
            + folder.format_resume_hint("train")
        ) from None
    folder.write_text("logs/wandb.id", run.id)
    run.define_metric("*", step_metric="epoch")
    if mode == "online":
        log.info("W&B: %s", run.url)
    return run
