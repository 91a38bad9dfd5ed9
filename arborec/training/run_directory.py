"""The run folder."""

import contextlib
import itertools
import json
import logging
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import yaml
from pydantic import TypeAdapter

from arborec.config.flags import read_flags
from arborec.config.provenance import PROVENANCE, Provenance, strip_provenance
from arborec.datamodules.history import write_history
from arborec.datamodules.split import Split
from arborec.errors import ArborecError
from arborec.files import remove_temporary_files, write_atomically
from arborec.settings import Config
from arborec.training.interrupts import RERUN_HINT

USER_SCORES_FILE = "test_by_user.safetensors"
GROUP_SCORES_FILE = "test_by_group.json"
CODE = "code.fingerprint"
JOB = "slurm.job"
INDEX_FILE = "comparison.json"


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def numbered(cls, name: str) -> Iterator[Self]:
        """runs/name, runs/name-2, and so on without end."""
        for number in itertools.count(1):
            yield cls(Path("runs", name if number == 1 else f"{name}-{number}"))

    @classmethod
    def first_free(cls, name: str) -> Self:
        """Make the first of the numbered folders that no other run has made."""
        for folder in cls.numbered(name):
            with contextlib.suppress(FileExistsError):
                folder.path.mkdir(parents=True)
                break
        return folder

    @property
    def has_begun(self) -> bool:
        return (self.path / "config.yaml").is_file()

    def find_config(self) -> Path:
        if not self.has_begun:
            raise ArborecError(
                f"{self.path} is not a run directory: it has no config.yaml; check the path"
            )
        return self.path / "config.yaml"

    def read_config(self) -> Config:
        """Return every option of the run."""
        return strip_provenance(read_flags(self.find_config(), is_run_config=True))

    def begin(self, config: Config, provenance: Provenance, split: Split) -> None:
        """Only the folder's sole writer may call this."""
        for folder in (self.path, self.path / "checkpoints"):
            remove_temporary_files(folder)
        document = config | {PROVENANCE: provenance.to_flags()}
        self.write_text(
            "config.yaml", yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        )
        self.write_text("split.fingerprint", split.fingerprint)
        write_history(split.history, self.path)

    def format_resume_hint(self, command: str) -> str:
        if not self.has_begun:
            return RERUN_HINT
        path = str(self.path.absolute() if str(self.path).startswith(("-", "~")) else self.path)
        return f"To continue: arborec {command} --resume {shlex.quote(path)}"

    def find_fingerprint(self) -> str | None:
        """Return the fingerprint of the run's split. The runs of a comparison share one."""
        directories = [self.path]
        if (self.path.parent / INDEX_FILE).exists():
            directories += sorted(filter(Path.is_dir, self.path.parent.iterdir()))
        fingerprints = (RunDirectory(path).read_text("split.fingerprint") for path in directories)
        return next(filter(None, fingerprints), None)

    def check_data(self, split: Split) -> None:
        """Refuse data that differs from what the run started on."""
        recorded = self.read_text("split.fingerprint")
        if recorded is not None and not split.has_fingerprint(recorded):
            raise ArborecError(
                f"the data has changed since {self.path} started (its split's fingerprint was "
                f"{recorded} and is {split.fingerprint}); restore the data, or start a new run"
            )

    def has_other_code(self, fingerprint: str) -> bool:
        """Whether the user's own parts have been edited since the run started."""
        return self.read_text(CODE) not in (None, fingerprint)

    def read_metrics(self) -> dict[str, Any] | None:
        """`None` until the run has finished."""
        return self.read_json("metrics.json", dict)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        self.write_text("metrics.json", json.dumps(metrics, indent=2) + "\n")

    def read_user_scores(self) -> dict[str, np.ndarray] | None:
        """Each user's test scores, by metric."""
        return self._read_result(USER_SCORES_FILE, safetensors.numpy.load)

    def read_json(self, name: str, schema: Any = dict | list) -> Any:
        """Return a JSON file's content. It counts as damaged unless it has the type `schema`."""

        def parse(content: bytes) -> Any:
            value = json.loads(content)
            TypeAdapter(schema).validate_python(value)
            return value

        return self._read_result(name, parse)

    def _read_result(self, name: str, parse: Callable[[bytes], Any]) -> Any:
        """`None` for a result that is missing or damaged."""
        try:
            return parse((self.path / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError, safetensors.SafetensorError:
            notice = "%s is damaged, and is left out. Resuming its run writes it again."
            logging.getLogger("arborec").warning(notice, self.path / name)
            return None

    def read_text(self, name: str) -> str | None:
        file = self.path / name
        return file.read_text("utf-8", "replace") if file.exists() else None

    def write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as draft:
            draft.write_text(text, "utf-8")
