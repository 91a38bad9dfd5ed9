"""Progress on standard error: a bar on a terminal, and otherwise a line every 10 seconds."""

from time import monotonic
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from rich.progress import BarColumn, Progress, TextColumn

from arborec.callbacks.history import History
from arborec.terminal import PipeSafeConsole


class ProgressReport(Callback):
    """With `history`, also shows the loss and `monitor`. `transient` omits the final line."""

    def __init__(
        self, title: str, history: History | None = None, monitor: str = "", transient: bool = False
    ) -> None:
        self.title, self.history, self.monitor, self.transient = title, history, monitor, transient
        console = PipeSafeConsole(stderr=True)
        self._is_interactive = console.is_terminal or console.is_jupyter
        columns = title, BarColumn(bar_width=16), TextColumn("{task.description}")
        self._bar = Progress(
            *columns,
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
            transient=transient,
        )
        self._task = self._bar.add_task("", total=1)
        self._start_time = self._last_update_time = self._epochs_at_start = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, step: Any, batch_index: int
    ) -> None:
        epochs_done = trainer.current_epoch + (batch_index + 1) / trainer.num_training_batches
        if not self._start_time:  # the first step compiles kernels, so timing starts after it
            self._start_time = self._last_update_time = monotonic()
            self._epochs_at_start = epochs_done
            if self._is_interactive:
                self._bar.start()
        elif monotonic() - self._last_update_time > (0.25 if self._is_interactive else 10):
            self._show_progress(trainer, epochs_done)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._start_time and not self.transient:
            self._show_progress(trainer, trainer.current_epoch)
        self._close_bar()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _show_progress(self, trainer: Trainer, epochs_done: float) -> None:
        self._last_update_time, max_epochs = monotonic(), trainer.max_epochs or 1
        rows = self.history.rows if self.history else []
        seconds_per_epoch = (self._last_update_time - self._start_time) / max(
            epochs_done - self._epochs_at_start, 1e-9
        )
        minutes, seconds = divmod(round(seconds_per_epoch * max(max_epochs - epochs_done, 0)), 60)
        scores = [row[key] for row in rows if (key := f"valid/{self.monitor}") in row]
        fields = [f"epoch {int(epochs_done)}/{max_epochs}"]
        fields += [f"loss {rows[-1]['loss']:.4g}"] if rows else []
        fields += [f"valid {self.monitor} {scores[-1]:.4f}"] if scores else []
        text = "  ".join([*fields, f"{minutes}:{seconds:02} left"])
        if self._is_interactive:
            self._bar.update(
                self._task, completed=epochs_done / max_epochs, description=text, refresh=True
            )
        else:
            self._bar.console.out(f"{self.title}  {text}", highlight=False)
