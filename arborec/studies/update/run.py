"""One update, for the command line and for Python alike."""

import logging
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from pydantic import Field

from arborec.checkpoints import are_matrices_equal
from arborec.config.flags import flatten_options
from arborec.config.run import RunConfig
from arborec.datamodules.extend import extend_split
from arborec.datamodules.options import DataSettings
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.files import lock_directory, normalize_path
from arborec.kernels.memory import keep_freed_memory
from arborec.settings import Config, Settings, get_section, split_list_value
from arborec.studies.update.refitting import refit
from arborec.studies.update.state import State, require_free
from arborec.training.devices import silence_lightning
from arborec.training.interrupts import handle_interrupts
from arborec.training.memory import translate_memory_errors
from arborec.training.run import Run

log = logging.getLogger("arborec")

# The run's rows were filtered and scored under these, and an update does not use them anew.
FIXED = ("keep_repeats", "seen", "core", "split", "test_from", "valid_from", "seed")


class Update(Settings):
    epochs: int | None = Field(default=None, ge=1)
    """epochs for each trained part [a fifth of those that its first fit needed]"""
    all_new: bool = False
    """accept rows whose users, or whose items, are all new to the run"""
    devices: int = Field(default=1, ge=1)
    """number of devices; only 1 is supported"""


def update(run: str | Path | Run, data: Any, *, out: str | Path, **options: Any) -> Run:
    """Add rows to a run of `train`, `auto` or `update`, and write the refitted model to `out`.

    `data` is a file, several files or a DataFrame. It is read with the run's `--data.X` options,
    which `data={"name": SOURCE, "time_format": ...}` overrules. Keywords are the flags of
    `arborec update`. The old run is only read.
    """
    started, out = perf_counter(), normalize_path(out)
    path = run.folder if isinstance(run, Run) else normalize_path(run)
    flags = flatten_options(options | {"data": data})
    source, changes = flags.pop("data", None), get_section(flags, "data")
    own = Update.parse({k: v for k, v in flags.items() if not k.startswith(("data.", "trainer."))})
    trainer_options = RunConfig.parse(
        {k: flags[k] for k in flags if k.startswith("trainer.")}
    ).trainer
    if own.devices > 1 or trainer_options.get("num_nodes", 1) != 1:
        raise ArborecError("an update runs on one device; omit --devices and --trainer.num_nodes")
    for name in sorted(changes.keys() & FIXED):
        raise ArborecError(f"--data.{name} cannot change in an update; start a new run for that")
    require_free(out)
    with (
        handle_interrupts() as hint,
        silence_lightning(),
        translate_memory_errors(),
        lock_directory(out),
    ):
        require_free(out)  # another update may have finished meanwhile
        old = State.read(path)
        settings = _merge_settings(old.data, changes)
        split, added = extend_split(old.split, source, settings, own.all_new)
        _log_added_rows(split, added)

        keep_freed_memory()
        parts = old.parts
        if added["rows"] or own.epochs or not are_matrices_equal(old.split.train, split.train):
            parts = [refit(part, split, out, trainer_options, own.epochs) for part in parts]
        metrics = {
            "updated_from": str(path.resolve()),
            "read": list(split.sources),
            "added": added,
            "counts": split.get_sizes(),
            "seconds": {"total": perf_counter() - started},
        }
        replace(old, split=split, data=settings.to_flags(), parts=parts).write(out, metrics)
        hint.text = f"The update is complete, in {out}."
    return Run(out, own.to_flags() | settings.to_flags("data."), metrics)


def _merge_settings(stored: Config, overrides: Config) -> DataSettings:
    """`--data.allow` adds to the run's checks. Its `altered_ids` applies to one update only."""
    allowed = [name for name in stored.get("allow", ()) if name != "altered_ids"]
    allowed += split_list_value(overrides.get("allow", ()))
    return DataSettings.parse(stored | overrides | {"allow": sorted(set(allowed))}, "data.")


def _log_added_rows(split: Split, added: dict[str, int]) -> None:
    for line in split.format_summary():
        log.info("%s", line)
    if added["held"]:
        log.info(f"Skipped {added['held']:,} row(s) that the run or an earlier file holds already.")
    if added["rows"]:
        log.info("Adding {rows:,} rows, {users:,} users and {items:,} items.".format(**added))
    else:
        notice = "No new row passes the filters (%s); the model is fitted on the run's own rows."
        log.warning(notice, "; ".join(split.sources))
