"""Atomic replacement of a model directory."""

import zlib
from pathlib import Path

import pytest

from arborec.serving import model_directory
from arborec.serving.model_directory import (
    DATA_FILES,
    HEADER_FILE,
    read_model_files,
    write_model_files,
)

OLD_CONTENTS, NEW_CONTENTS = [b"old", b"same", b"old items"], [b"new", b"same", b"new items"]


@pytest.mark.parametrize("files_read", range(3))
def test_read_returns_new_model_if_replaced_during_read(tmp_path, monkeypatch, files_read):
    write_model_files(tmp_path, {"name": "old"}, OLD_CONTENTS)
    read_verified, calls = model_directory._read_verified, []

    def replace_then_read(*arguments):
        if len(calls) == files_read:
            write_model_files(tmp_path, {"name": "new"}, NEW_CONTENTS)
        calls.append(arguments)
        return read_verified(*arguments)

    monkeypatch.setattr(model_directory, "_read_verified", replace_then_read)
    header, contents = read_model_files(tmp_path)
    assert (header["name"], contents) == ("new", NEW_CONTENTS)


@pytest.mark.parametrize("files_written", range(4))
def test_failed_write_leaves_old_model_intact(tmp_path, monkeypatch, files_written):
    write_model_files(tmp_path, {}, OLD_CONTENTS)
    replace, replaced_paths = Path.replace, []

    def replace_or_fail(temporary_path, target):
        if len(replaced_paths) == files_written:
            raise OSError("the disk is full")
        replaced_paths.append(replace(temporary_path, target))

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(OSError, match="full"):
        write_model_files(tmp_path, {}, NEW_CONTENTS)
    assert read_model_files(tmp_path)[1] == OLD_CONTENTS


@pytest.mark.parametrize("old_format", [1, 2])
def test_write_deletes_only_files_of_replaced_model(tmp_path, old_format):
    if old_format == 1:
        checksums = ", ".join(f'"{name}": {zlib.crc32(b"old")}' for name in DATA_FILES)
        (tmp_path / HEADER_FILE).write_text(f'{{"arborec_format": 1, "crc32": {{{checksums}}}}}')
        for name in DATA_FILES:
            (tmp_path / name).write_bytes(b"old")
    else:
        write_model_files(tmp_path, {}, OLD_CONTENTS)
    assert read_model_files(tmp_path)[1][0] == b"old"
    (tmp_path / "users-unrelated.arrow").write_text("unrelated")
    write_model_files(tmp_path, {}, NEW_CONTENTS)
    assert read_model_files(tmp_path)[1] == NEW_CONTENTS
    assert (tmp_path / "users-unrelated.arrow").read_text() == "unrelated"
    assert len(list(tmp_path.iterdir())) == len(DATA_FILES) + 2
