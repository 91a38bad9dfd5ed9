"""One run of `auto`, for the command line and for Python alike."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from arborec.config.provenance import Provenance
from arborec.datamodules.datamodule import InteractionDataModule
from arborec.files import lock_directory, require_empty_directory
from arborec.kernels.memory import keep_freed_memory
from arborec.studies.auto.clock import Clock
from arborec.studies.auto.options import AutoConfig
from arborec.studies.auto.stages import Stages
from arborec.training.build import load_run_split, resolve_config
from arborec.training.devices import Devices, silence_lightning
from arborec.training.interrupts import handle_interrupts
from arborec.training.request import collect_flags, get_run_directory
from arborec.training.run import Run, announce
from arborec.training.run_directory import RunDirectory


def auto(
    data: Any = None,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    **options: Any,
) -> Run:
    """Fit the rankers that suit the data, blend them on validation, test once, and write a run.

    Keywords are the flags of `arborec auto`, such as `minutes=5` and `final=True`. `data` may also
    be a DataFrame or a SciPy matrix. `run.metrics["parts"]` has each part's score and weight.
    """
    started = monotonic()
    with handle_interrupts() as hint, silence_lightning(), ExitStack() as held:
        folder = get_run_directory(config, out, resume)
        flags, source = collect_flags(data, options, config, folder if resume else None, "auto")
        settings = AutoConfig.parse(flags)
        devices = Devices(1, settings.run.trainer)
        if folder:
            held.enter_context(lock_directory(folder.path))
            if resume:
                settings.check_continues(folder.read_config())
            else:
                require_empty_directory(
                    folder.path, "choose another --out, or continue with --resume"
                )
        split = load_run_split(source, settings.run, folder)
        # Refuse what cannot be scored or trained before anything is written.
        datamodule = InteractionDataModule(split)
        for part in ("valid", "test"):
            datamodule.build_held_out(part)
        if settings.fixed:
            resolve_config(settings.run, datamodule.graph, devices.device)
        del datamodule
        if folder is None:
            folder = RunDirectory.first_free(f"auto-{settings.run.data_label}")
            held.enter_context(lock_directory(folder.path))
        folder.check_data(split)
        hint.text = partial(folder.format_resume_hint, "auto")
        flags = settings.to_flags()
        folder.begin(flags, Provenance.from_options("auto", flags, typed=flags), split)
        announce(split, folder)

        keep_freed_memory()
        clock = Clock(settings.own.minutes, started)
        found = Stages(settings, split, folder, clock, devices).run()
        metrics = {"data": split.get_sizes(), "fingerprint": split.fingerprint, **found}
        metrics["seconds"]["total"] = max(clock.used, sum(found["seconds"].values()))
        folder.write_metrics(metrics)
        return Run(folder.path, flags, metrics)
