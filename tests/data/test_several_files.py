"""Multiple files as one table, item names, and the recent-popularity baseline."""

import json
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.csv
import pytest
from samples import get_pairs

import arborec
from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers import _reject_duplicate_files
from arborec.errors import ArborecError
from tests.data.test_times import DAY, NEW_YEAR, orders


def test_multiple_files_form_one_table_in_cli_config_and_python_api(run_cli):
    pyarrow.csv.write_csv(orders()[:250], "jan 1.csv")
    pyarrow.csv.write_csv(orders()[250:], "feb.csv")
    expected_fingerprint = load_split(orders()).fingerprint
    assert expected_fingerprint in run_cli("data", "jan 1.csv", "feb.csv")[1]
    Path("custom.yaml").write_text("data: [jan 1.csv, feb.csv]\nbaseline: popularity\n")
    for flags in (
        ("--data", "feb.csv", "jan 1.csv", "--baseline", "popularity", "--out", "a"),
        ("--resume", "a"),
        ("--config", "a/config.yaml", "--out", "b"),
        ("--config", "custom.yaml", "--out", "c"),
    ):
        assert run_cli("train", *flags)[0] == 0
    arborec.train([Path("jan 1.csv"), "feb.csv"], baseline="popularity", out="d")
    assert {Path(run, "split.fingerprint").read_text() for run in "abcd"} == {expected_fingerprint}


@pytest.mark.parametrize(
    ("second_content", "message"),
    [
        ("user,item,rating\n1,3,5\n", "must have the same columns"),
        ("user,item\n1,2\n", "hold the same rows"),
        (None, "b.csv' is not a file"),
    ],
)
def test_incompatible_duplicate_or_missing_file_raises_error(second_content, message, tmp_path):
    (tmp_path / "a.csv").write_text("user,item\n1,2\n")
    if second_content:
        (tmp_path / "b.csv").write_text(second_content)
    with pytest.raises(ArborecError, match=message):
        load_split([tmp_path / "a.csv", tmp_path / "b.csv"])


def test_duplicate_file_check_is_linear_in_file_count():
    comparison_count = 0

    class CountingTable:
        def __init__(self, table):
            self.table = table

        def __len__(self):
            return len(self.table)

        def take(self, indices):
            return self.table.take(indices)

        def equals(self, second_content):
            nonlocal comparison_count
            comparison_count += 1
            return self.table.equals(second_content.table)

    tables = [CountingTable(pa.table({"user": ["u"], "item": [f"i{n % 50}"]})) for n in range(51)]
    readings = [SimpleNamespace(source=f"{n}.csv", table=table) for n, table in enumerate(tables)]
    with pytest.raises(ArborecError, match=r"0\.csv and 50\.csv hold the same rows"):
        _reject_duplicate_files(readings)
    assert comparison_count == 1


@pytest.mark.parametrize("column", ["Description", "title"])
def test_item_name_is_most_frequent_value(column):
    names = ["damaged", *["mug"] * 5, "?", None, *["plate"] * 4, None]
    table = pa.table({"user": range(13), "item": [1] * 6 + [2] * 6 + [3], column: names})
    assert load_split(table).item_names.to_pylist() == ["mug", "plate", None]


def test_recent_baseline_selects_window_on_validation_without_test_leakage(run_cli):
    """Old items sold more than item 98, and item 99 sells best only in the test period."""
    sales = [(0, 0, range(60)), *((item, 7 * item, range(30)) for item in range(1, 25))]
    sales += [(98, 200, range(5)), (98, 201, range(30, 40)), (99, 202, range(60))]
    rows = [(user, item, NEW_YEAR + day * DAY) for item, day, users in sales for user in users]
    columns = dict(zip(("user", "item", "time"), zip(*rows, strict=True), strict=True))
    pyarrow.csv.write_csv(pa.table(columns), "sales.csv")
    dates = "--data.valid_from", "2024-07-20", "--data.test_from", "2024-07-21"
    flags = "--data", "sales.csv", "--baseline", "recent", "--out", "a"
    status, _, stderr = run_cli("train", *flags, *dates)
    assert (status, "Test runs from 2024-07-21 to 2024-07-21" in stderr) == (0, True)
    assert json.loads(Path("a/metrics.json").read_text())["chosen"] == {"baseline.days": 1}
    assert arborec.Recommender.load("a").recommend("50", 1)["item"].to_pylist() == ["98"]


def test_recent_baseline_raises_error_without_timestamps(tmp_path):
    with pytest.raises(ArborecError, match="needs the time of every row"):
        arborec.train(orders().drop_columns("time"), baseline="recent", out=tmp_path / "a")
    assert not list(tmp_path.glob("a/*"))


def write_daily_files(directory, dates):
    paths = [directory / f"{index}.csv" for index in range(len(dates))]
    for index, (path, date) in enumerate(zip(paths, dates, strict=True)):
        path.write_text(f"user,item,date\nu1,i{index},{date}\n")
    return paths


@pytest.mark.parametrize(
    "dates",
    [("01/01/2024", "05/01/2024", "13/01/2024"), ("01/01/2024", "01/05/2024", "01/13/2024")],
)
def test_multiple_files_share_one_date_order(dates, tmp_path):
    history = load_split(write_daily_files(tmp_path, dates)).history
    assert history.rows.time.tolist() == [NEW_YEAR + day * DAY for day in (0, 4, 12)]


def test_multiple_files_with_ambiguous_dates_warn_once(tmp_path, caplog):
    paths = write_daily_files(tmp_path, ["05/01/2024", "06/01/2024", "07/01/2024"])
    assert load_split(paths).history.rows.time is None
    assert caplog.text.count("--data.date_order dmy or mdy") == 1
    with pytest.raises(ArborecError, match=r"0\.csv, line 2"):
        load_split(paths, DataSettings(split="user_time"))


def test_row_in_several_files_counts_once_unless_resumed_run_kept_it(tmp_path):
    contents = ["u,a,1\nu,b,2\nu,b,2\nu,c,3\n", "u,c,3\nu,c,4\nu,d,5\n"]
    paths = [tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "concatenated.csv"]
    for path, content in zip(paths, [*contents, "".join(contents)], strict=True):
        path.write_text("user,item,time\n" + content)
    settings = DataSettings(keep_repeats=True)
    assert [item for _, item in get_pairs(load_split(paths[:2], settings))] == list("abbccd")
    stored = load_split(paths[2], settings).fingerprint
    assert load_split(paths[:2], settings, stored).fingerprint == stored
