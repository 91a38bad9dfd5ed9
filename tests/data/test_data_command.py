"""`arborec data`."""

import json
import logging
import subprocess
import sys

import pytest
from samples import format_csv, get_pairs, load_with_options, write_file

from arborec.cli import main
from arborec.datamodules.split import SPLIT_NAMES


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command binds a handler to this test's standard error.
    monkeypatch.setattr(logging.getLogger("arborec"), "handlers", [])
    write_file(tmp_path / "a.csv", format_csv())


def test_data_command_reports_steps_and_statistics(tmp_path, capsys):
    write_file(
        tmp_path / "train.csv", "user,item,rating\nu,a,5\nu,a,5\nu,b,4\nu,c,1\nu,d,0\n,e,5\n"
    )
    write_file(tmp_path / "valid.csv", "user,item,rating\nu,f,5\n")
    write_file(tmp_path / "test.csv", "user,item,rating\nv,a,5\n")
    assert main(["data", ".", "--data.min_rating", "2"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "Read train.csv: 6 rows; user = user, item = item, rating = rating",
        "no user or no item 2 5 7 1",
        "rating of 0 or less 2 4 6 1",
        "below --data.min_rating 2 2 3 5 1",
        "repeated pairs 2 3 4 1",
        "train 1 2 2",
        "users 2 2 2 2 2",
        "Sparsity 33.333%",
        "Held out, not in train 1 users, 1 items",
        "NTCF depths (tau 0.1) L-1: 66.7%, L: 0.0%, L+1: 33.3%",
        f"Fingerprint {load_with_options('.', min_rating=2).fingerprint}",
    } <= set(lines)


def test_report_columns_stay_aligned_with_a_long_filter(tmp_path, capsys):
    write_file(
        tmp_path / "b.csv", "user,item,event\n" + "".join(f"u,i{n},purchase\n" for n in range(5))
    )
    assert main(["data", "b.csv", "--data.where", "event=purchase"]) == 0
    steps = capsys.readouterr().out.split("\n\n")[1].splitlines()
    assert len(set(map(len, steps))) == 1


def test_json_flag_prints_the_counts(capsys):
    assert main(["data", "a.csv", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert [counts[key] for key in ("users", "items", *SPLIT_NAMES)] == [6, 9, 24, 6, 6]


@pytest.mark.parametrize("keep_repeats", [False, True])
def test_tsv_export_round_trips(tmp_path, keep_repeats):
    write_file(tmp_path / "a.csv", format_csv() + format_csv([['say "x",\ty', "-1", 5, ""]] * 9))
    assert main(["data", "a.csv", "--out", "split", f"--data.keep_repeats={keep_repeats}"]) == 0
    original, reloaded = (
        load_with_options(source, keep_repeats=keep_repeats) for source in ("a.csv", "split")
    )
    assert original.fingerprint == reloaded.fingerprint


def test_adjacency_export_maps_back_to_the_ids(tmp_path):
    assert main(["data", "a.csv", "--out", "split", "--format", "adjacency"]) == 0
    ids = json.loads((tmp_path / "split" / "ids.json").read_text())
    for split_name in SPLIT_NAMES:
        lines = (tmp_path / "split" / f"{split_name}.txt").read_text().splitlines()
        adjacency = [list(map(int, line.split())) for line in lines]
        actual = [
            (ids["users"][user], ids["items"][i]) for user, *items in adjacency for i in items
        ]
        assert sorted(actual) == get_pairs(load_with_options("a.csv"), split_name)


def test_tsv_export_escapes_formulas(tmp_path):
    write_file(tmp_path / "b.csv", "user,item\n=1+1,@a\n")
    assert main(["data", "b.csv", "--out", "split"]) == 0
    assert (tmp_path / "split" / "train.tsv").read_text() == "user\titem\n'=1+1\t'@a\n"


def test_export_rejects_a_non_empty_output_directory(tmp_path, capsys):
    existing_file = write_file(tmp_path / "split" / "train.tsv", "existing")
    assert main(["data", "a.csv", "--out", "split"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert existing_file.read_text() == "existing"


def test_data_command_does_not_import_torch():
    code = "import sys, arborec.cli as c; sys.exit(c.main(['data']) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_data_command_expands_home_directory_in_out(run_cli, clicks_csv, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run_cli("data", clicks_csv, "--out", "~/split")[0] == 0
    assert (tmp_path / "home/split/train.tsv").exists()
