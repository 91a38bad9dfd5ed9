"""File layouts of published data sets, fixed-split directories and id files."""

import gzip
import json
import logging
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse
from samples import format_csv, get_pairs, load_with_options, write_file

from arborec.datamodules.readers.id_list import read_ids
from arborec.errors import ArborecError

# Every user has 8 of 30 items.
ITEMS_BY_USER = {user: [(user * 3 + step * 7) % 30 for step in range(8)] for user in range(24)}
SPLIT_SLICES = {"train": slice(0, 5), "valid": slice(5, 6), "test": slice(6, 8)}


def get_edges(item_slice=slice(None)):
    return sorted((str(u), str(i)) for u, items in ITEMS_BY_USER.items() for i in items[item_slice])


def format_lines(format_line, item_slice=slice(None)):
    return "".join(
        f"{format_line(user, [*map(str, items[item_slice])])}\n"
        for user, items in ITEMS_BY_USER.items()
    )


def format_table(item_slice=slice(None)):
    return format_csv([("user", "item"), *get_edges(item_slice)])


def assert_expected_splits(split):
    assert {name: get_pairs(split, name) for name in SPLIT_SLICES} == {
        n: get_edges(p) for n, p in SPLIT_SLICES.items()
    }


@pytest.mark.parametrize(
    "format_line",
    [
        lambda user, items: f"{user} {' '.join(items)}",
        lambda user, items: f"{user}:{' '.join(items)}",
        lambda user, items: f"{user}: {' '.join(items)} ",
        lambda user, items: "\n".join(f"{user} {item} 1" for item in items),
        lambda user, items: "\n".join(f"{user} {item} 4.5\t978300000" for item in items),
        lambda user, items: "\n".join(f"{user} {item} 4.0 978300000" for item in items),
        lambda user, items: "\n".join(f"{user}.0 {item}.00" for item in items),
    ],
)
def test_load_split_reads_space_separated_layouts(tmp_path, format_line):
    for name, item_slice in SPLIT_SLICES.items():
        write_file(tmp_path / f"{name}.txt", format_lines(format_line, item_slice))
    assert_expected_splits(load_with_options(tmp_path))


@pytest.mark.parametrize("separators", [",,", "\t ", "|,", ":,", "; "])
def test_adjacency_layout_accepts_other_separators(tmp_path, separators):
    text = format_lines(lambda user, items: f"{user}{separators[0]}{separators[1].join(items)}")
    assert (
        get_pairs(load_with_options(write_file(tmp_path / "a.txt", text), layout="adjacency"))
        == get_edges()
    )


@pytest.mark.parametrize("separator", [",", "\t"])
def test_adjacency_layout_reads_bracketed_list_cells(tmp_path, separator):
    rows = [
        ("user_id", "item_id"),
        *((u, [*map(str, items)]) for u, items in ITEMS_BY_USER.items()),
    ]
    path = write_file(tmp_path / "a.csv", format_csv(rows, delimiter=separator))
    assert get_pairs(load_with_options(path, layout="adjacency")) == get_edges()


def test_spaces_and_tabs_both_separate_columns(tmp_path):
    text = "".join(f"{user} {item} 0\t{n}\n" for n, (user, item) in enumerate(get_edges(), 20))
    path = write_file(tmp_path / "a.txt", text)
    with pytest.raises(ArborecError, match=r"--data\.layout"):
        load_with_options(path)
    assert get_pairs(load_with_options(path, user=1, item=2, rating="ignore")) == get_edges()
    text = text.replace(" 0\t", " 5\t")
    split = load_with_options(
        write_file(path, "user item rating\ttime\n" + text), min_rating=4, split="leave_last"
    )
    assert get_pairs(split) == get_edges()


def test_adjacency_layout_preserves_colons_in_ids(tmp_path):
    split = load_with_options(write_file(tmp_path / "a.txt", "u1:x i:1 i:2\nu2:x i:1\n"))
    assert get_pairs(split) == [("u1:x", "i:1"), ("u1:x", "i:2"), ("u2:x", "i:1")]


def test_counted_lists_require_layout_option_and_valid_counts(tmp_path):
    item_lists = [items[: 3 + user % 5] for user, items in ITEMS_BY_USER.items()]
    path = write_file(
        tmp_path / "users.dat", format_csv(([len(i), *i] for i in item_lists), delimiter=" ")
    )
    with pytest.raises(ArborecError, match="counted"):
        load_with_options(path)
    expected = sorted((str(u), str(i)) for u, items in enumerate(item_lists) for i in items)
    assert get_pairs(load_with_options(path, layout="counted")) == expected
    with pytest.raises(ArborecError, match="list 2 does not start"):
        load_with_options(write_file(path, "1 5\n3 5 6\n"), layout="counted")


def test_ragged_line_in_triples_raises_error(tmp_path):
    text = format_lines(lambda user, items: "\n".join(f"{user} {item} 1" for item in items))
    with pytest.raises(ArborecError, match="line 193: expected 3 cells"):
        load_with_options(write_file(tmp_path / "a.txt", text + "3 4\n"))


def test_load_split_reads_sparse_npz_and_rejects_pickle(tmp_path):
    for name, item_slice in SPLIT_SLICES.items():
        users, items = np.array(get_edges(item_slice), int).T
        matrix = scipy.sparse.csr_array((np.ones(len(users)), (users, items)))
        scipy.sparse.save_npz(tmp_path / f"{name}.npz", matrix)
    assert_expected_splits(load_with_options(tmp_path))
    with pytest.raises(ArborecError, match=r"is a pickle.*save_npz"):
        load_with_options(write_file(tmp_path / "a.pkl", pickle.dumps(matrix)))
    np.savez(tmp_path / "dense.npz", a=np.ones(3))
    with pytest.raises(ArborecError, match="not a matrix"):
        load_with_options(tmp_path / "dense.npz")


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "validate.csv", "test.csv"),
        ("shop_train.csv", "shop_val.csv", "shop_test.csv"),
        ("Training-2024.csv", "Validation-2024.csv", "Testing-2024.csv"),
        ("shopTrain.csv", "shopDev.csv", "shopTest.csv"),
        ("ml.train.rating", "ml.valid.rating", "ml.test.rating"),
    ],
)
def test_split_files_are_matched_by_name_and_unread_files_are_logged(tmp_path, names, caplog):
    for name, item_slice in zip(names, SPLIT_SLICES.values(), strict=True):
        write_file(tmp_path / name, format_table(item_slice))
    for other in ("ml.test.negative", "latest.csv", "val_features.csv"):
        write_file(tmp_path / other, "x")
    assert_expected_splits(load_with_options(tmp_path))
    assert "latest.csv, ml.test.negative, val_features.csv" in caplog.text


def test_split_flags_select_files_in_directory_or_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, item_slice in zip("abc", SPLIT_SLICES.values(), strict=True):
            archive.write(
                write_file(tmp_path / "in" / f"{name}.csv", format_table(item_slice)),
                f"in/{name}.csv",
            )
    flags = {"train": "a.csv", "valid": "b.csv", "test": "c.csv"}
    assert_expected_splits(load_with_options(tmp_path / "in", **flags))
    assert_expected_splits(load_with_options(tmp_path / "a.zip", **flags))
    assert_expected_splits(
        load_with_options(tmp_path, **{key: f"in/{name}" for key, name in flags.items()})
    )
    for source, options, message in (
        ("in", flags | {"test": "d.csv"}, "--data.test d.csv must name one file"),
        ("in", flags | {"test": "a.csv"}, "cannot be two splits"),
        ("in", {"train": "a.csv"}, "needs train.* and test"),
        ("in/a.csv", flags, "in a directory"),
    ):
        with pytest.raises(ArborecError, match=message):
            load_with_options(tmp_path / source, **options)


def test_shard_directory_is_read_as_one_table(tmp_path):
    for name, item_slice in SPLIT_SLICES.items():
        frame, directory = (
            pd.DataFrame(get_edges(item_slice), columns=["user", "item"]),
            tmp_path / name,
        )
        write_file(directory / "_SUCCESS", "")
        for number, shard in enumerate([frame[:0], frame[:9], frame[9:]]):
            shard.to_parquet(directory / f"part-0000{number}-a.snappy.parquet")
    assert_expected_splits(load_with_options(tmp_path))
    assert get_pairs(load_with_options(tmp_path / "train")) == get_edges(SPLIT_SLICES["train"])


@pytest.mark.parametrize("indent", [None, 2])
def test_load_split_reads_json_array(tmp_path, indent):
    text = json.dumps([{"user": int(u), "item": float(i)} for u, i in get_edges()], indent=indent)
    assert get_pairs(load_with_options(write_file(tmp_path / "a.json", text))) == get_edges()


@pytest.mark.parametrize("id_column", ["user", "item"])
@pytest.mark.parametrize("float_split", SPLIT_SLICES)
def test_float_ids_match_integer_ids_across_splits(tmp_path, id_column, float_split):
    for name, item_slice in SPLIT_SLICES.items():
        frame = pd.DataFrame(get_edges(item_slice), columns=["user", "item"]).astype(int)
        frame.astype({id_column: float} if name == float_split else {}).to_csv(
            tmp_path / f"{name}.csv"
        )
    assert_expected_splits(load_with_options(tmp_path))


def test_splits_with_disjoint_ids_raise_error(tmp_path):
    write_file(tmp_path / "train.csv", format_table(SPLIT_SLICES["train"]))
    write_file(
        tmp_path / "test.csv",
        format_table(SPLIT_SLICES["test"]).replace(",", ",00").replace("00item", "item"),
    )
    with pytest.raises(ArborecError, match=r"no item of test is in train.*'0'.*'000'"):
        load_with_options(tmp_path)


def test_numeric_column_option_raises_error_only_if_ambiguous(tmp_path):
    frame, path = pd.DataFrame([(*edge, 15.0) for edge in get_edges()]), tmp_path / "a.csv"
    frame.to_csv(path)
    for header in (None, True):
        for user, item in ((2, 3), (0, 1), ("#2", "#3")):
            assert (
                get_pairs(load_with_options(path, user=user, item=item, header=header))
                == get_edges()
            )
    assert get_pairs(load_with_options(frame, user=0, item=1)) == get_edges()
    for source in (path, frame):
        with pytest.raises(ArborecError, match=r"name or its position.*'#1'"):
            load_with_options(source, user=1, item=2)


def test_item_column_detection_prefers_parent_asin():
    frame = pd.DataFrame({"user_id": ["u", "u"], "asin": ["a", "b"], "parent_asin": ["p", "p"]})
    assert (
        get_pairs(load_with_options(frame))
        == get_pairs(load_with_options(frame.drop(columns="asin")))
        == [("u", "p")]
    )


def test_headerless_file_logs_roles_of_first_row(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    load_with_options(write_file(tmp_path / "a.csv", "B01,A7,4.0\nB02,A7,5.0\n"))
    assert "user B01, item A7, rating 4.0" in caplog.text


@pytest.mark.parametrize("null_marker", [r"\N", "NULL", "#N/A"])
def test_rows_with_null_marker_ids_are_dropped(tmp_path, null_marker):
    split = load_with_options(
        write_file(tmp_path / "a.csv", f"user,item\n{null_marker},a\nu,a\nu,{null_marker}\n")
    )
    assert get_pairs(split) == [("u", "a")] and split.steps[0].dropped == 2


def test_explicit_encoding_rejects_invalid_byte(tmp_path):
    content = "user,item\nZoë,a\n".encode("utf-8-sig")
    assert get_pairs(
        load_with_options(write_file(tmp_path / "a.csv", content), encoding="utf-8")
    ) == [("Zoë", "a")]
    with pytest.raises(ArborecError, match="line 3: byte 0xe9 is not valid utf-8"):
        load_with_options(write_file(tmp_path / "a.csv", content + b"\xe9,b\n"), encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [
        ("i1\nPAID\n\nvideo_id\ni4\n", ["i1", "PAID", "video_id", "i4"]),
        ("Toy Story\nbook\n", ["Toy Story", "book"]),
        ('Sold out\nExported,May\n\nItem ID\n"i1",\n i2\n', ["i1", "i2"]),
        ("sep=;\nname;sku\nTea;i1\nJam;i2\n", ["i1", "i2"]),
        ('a;\n"b\nc"\nd\ne\n', ["a;", "b\nc", "d", "e"]),
        ("item\n'-i16\n''=a\n'tis\n", ["-i16", "'=a", "'tis"]),
        ('["i1",\n 7, 8.0]', ["i1", "7", "8"]),
        ("[REC]\n", ["[REC]"]),
        ("", []),
        ("\ufeff", []),
    ],
)
def test_read_ids_skips_headers_and_unescapes_cells(tmp_path, text, expected_ids, caplog):
    assert read_ids(write_file(tmp_path / "ids.txt", text)) == expected_ids
    assert "decode" not in caplog.text


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_read_ids_reads_from_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b'["i1", "i2"]')
    os.close(write_descriptor)
    try:
        assert read_ids(Path(f"/dev/fd/{read_descriptor}")) == ["i1", "i2"]
    finally:
        os.close(read_descriptor)


def test_read_ids_supports_table_formats(tmp_path):
    frame = pd.DataFrame({"stock": [0, 0], "item_id": [7, 8]})
    frame.to_parquet(tmp_path / "ids.parquet")
    frame.to_json(tmp_path / "objects.json", orient="records")
    frame.to_json(tmp_path / "ids.jsonl", orient="records", lines=True)
    write_file(tmp_path / "ids.json", "[7, 8]")
    write_file(tmp_path / "ids.txt.gz", gzip.compress(b"7\n8\n"))
    workbook = openpyxl.Workbook()
    for row in (["Sold out"], [], ["Item ID", "stock"], [7, 0], [8, 0]):
        workbook.active.append(row)
    workbook.save(tmp_path / "ids.xlsx")
    assert [read_ids(path) for path in tmp_path.iterdir()] == [["7", "8"]] * 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"u1": ["i1"]}', "'u1' holds more than one value"),
        ('[{"a": 1, "b": 2}]', "exactly one name such as user_id"),
        ("['i1']", "line 1: expected"),
    ],
)
def test_read_ids_rejects_json_without_one_id_column(tmp_path, text, message):
    with pytest.raises(ArborecError, match=message):
        read_ids(write_file(tmp_path / "ids.json", text))
