"""One log row per epoch: the logged values, the learning rate and the timings."""

import csv
import statistics
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from arborec.kernels.timing import DeviceTimer, IntervalReader

Row = dict[str, float]


class EpochCSVLogger(Logger):
    """Writes one CSV row per epoch. Logged values accumulate in `row` until `History` writes it.

    Lightning's `CSVLogger` would write training and validation as two rows, delete the file before
    a checkpoint is read, and parse `::` in the path as a chain of URLs.
    """

    def __init__(self, file: Path, prefix: str = "") -> None:
        """`prefix` is removed from each logged name."""
        self.file, self.prefix = file, prefix
        self.row: Row = {}
        self._columns: list[str] = []
        self._written_row_count = 0

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        """Where `ModelCheckpoint` saves by default. Absolute, so that it has no URL scheme."""
        return str(self.file.parent.absolute())

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.row |= {name.removeprefix(self.prefix): float(v) for name, v in metrics.items()}

    def log_hyperparams(self, params: Any = None) -> None:
        """Do nothing: the run's config.yaml has the hyperparameters."""

    @rank_zero_only
    def write_rows(self, rows: list[Row]) -> None:
        """Append the rows not yet written. The first call, or a new column, rewrites the file."""
        columns = sorted(set(self._columns).union(*rows[self._written_row_count :]))
        start = self._written_row_count if columns == self._columns else 0
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("a" if start else "w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, columns)
            if not start:
                writer.writeheader()
            writer.writerows(rows[start:])
        self._columns, self._written_row_count = columns, len(rows)


class History(Callback):
    """Times the epochs, and checkpoints their rows, so a resumed run logs each epoch once."""

    def __init__(self, csv_logger: EpochCSVLogger | None = None) -> None:
        self.csv_logger = csv_logger
        self.rows: list[Row] = []
        self.resumed_seconds = 0.0
        """The fit's elapsed time before this process resumed it."""
        self._measurements: Row = {}
        self._scores: Row = {}
        self._step_laps: list[IntervalReader] = []
        self._sampling_lap: IntervalReader = lambda: 0.0
        self._stopwatch = DeviceTimer(torch.device("cpu"))
        self._triple_count = self._written_row_count = 0
        self._start_time = perf_counter()

    @property
    def step_seconds(self) -> float:
        return statistics.median(row["seconds/step"] for row in self.rows)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._start_time, self._stopwatch = perf_counter(), DeviceTimer(module.device)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._write_rows()
        self._stopwatch = DeviceTimer(module.device)

    def on_train_batch_start(
        self, trainer: Trainer, module: Any, step: Any, batch_index: int
    ) -> None:
        if not self._step_laps:
            self._sampling_lap = (
                self._stopwatch.record_interval()
            )  # the first batch samples for the whole epoch
            self._measurements["lr"] = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, step: Any, batch_index: int
    ) -> None:
        self._triple_count += len(step.batch)
        self._step_laps.append(self._stopwatch.record_interval())

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._measurements["seconds/valid"] = self._stopwatch.record_interval()()
        self._scores = {
            f"valid/{name}": value for name, value in module.evaluation_result.scores.items()
        }
        self._log_epoch_number(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        step_count = len(trainer.train_dataloader or ())
        sampling_seconds, step_seconds = self._sampling_lap(), [lap() for lap in self._step_laps]
        measurements = self._measurements | {
            "triples_per_second": self._triple_count / (sum(step_seconds) + sampling_seconds),
            "seconds/step": statistics.median(step_seconds) + sampling_seconds / step_count,
            "seconds/elapsed": self._get_elapsed_seconds(),
        }
        module.log_epoch(measurements)
        self._log_epoch_number(trainer, module)
        # The checkpoint is written before Lightning passes this epoch's values to the loggers.
        logged = self.csv_logger.row if self.csv_logger else {}
        epoch = {"epoch": trainer.current_epoch + 1}
        self.rows.append({**logged, **module.epoch_losses, **self._scores, **measurements, **epoch})
        self._measurements, self._scores, self._step_laps, self._triple_count = {}, {}, [], 0

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._write_rows()

    def on_exception(self, trainer: Trainer, module: Any, error: BaseException) -> None:
        if self.rows and not isinstance(error, OSError):
            self._write_rows()

    def _write_rows(self) -> None:
        if not self.csv_logger or self._written_row_count == len(self.rows):
            return
        if self.csv_logger.row.get("epoch") == self.rows[-1]["epoch"]:
            self.rows[-1] = self.csv_logger.row | self.rows[-1]
            self.csv_logger.row = {}
        self.csv_logger.write_rows(self.rows)
        self._written_row_count = len(self.rows)

    @staticmethod
    def _log_epoch_number(trainer: Trainer, module: Any) -> None:
        """A run counts its epochs from 1, whereas Lightning's loggers count from 0."""
        module.log("epoch", trainer.current_epoch + 1.0, sync_dist=trainer.world_size > 1)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "seconds": self._get_elapsed_seconds()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.resumed_seconds = state["rows"], state["seconds"]

    def _get_elapsed_seconds(self) -> float:
        return self.resumed_seconds + perf_counter() - self._start_time
