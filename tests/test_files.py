"""Locks, failed writes, and errors that cross process boundaries."""

import errno
import os
import pickle
import re
import resource
from pathlib import Path

import numpy as np
import pytest

from arborec.errors import ArborecError, Interrupted
from arborec.files import create_new_file, lock_directory, stage_directory, write_atomically


class RowError(ArborecError):
    def __init__(self, row, column):
        super().__init__(f"row {row}, column {column}")
        self.row = row


def write_bytes(path):
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(bytes(100_000))


def write_new_file(path):
    with create_new_file(path) as temporary_path:
        temporary_path.write_bytes(bytes(100_000))


def write_directory(path):
    with stage_directory(path) as staging_directory:
        np.save(staging_directory / "array.npy", np.zeros(100_000))


@pytest.mark.parametrize("write", [write_bytes, write_new_file, write_directory])
@pytest.mark.parametrize("size_limit", [0, 1_000])
def test_failed_write_names_its_target_and_leaves_no_file(write, size_limit, tmp_path):
    target, limits = tmp_path / "output", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match=f"disk space.*'{re.escape(str(target))}'"):
            write(target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_stale_lock_error_names_lock_file_without_flock(error_number, tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr("socket.gethostname", lambda: "first-node")
    with lock_directory(tmp_path):
        files_of_killed_writer = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path, content in files_of_killed_writer.items():
        path.write_bytes(content)
    monkeypatch.setattr("socket.gethostname", lambda: "second-node")
    with (
        pytest.raises(ArborecError, match="delete the lock file") as raised,
        lock_directory(tmp_path),
    ):
        pass
    Path(str(raised.value).partition("delete the lock file ")[2]).unlink()
    with lock_directory(tmp_path):
        (tmp_path / "result").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


@pytest.mark.parametrize("error", [Interrupted(15), RowError(3, "user")])
def test_error_survives_pickling(error):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))
