"""Encodings, dialects and containers of the same rows must give the same split."""

import bz2
import csv
import gzip
import json
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import HEADER, ROWS, format_csv, get_pairs, load_with_options, write_file
from scipy.sparse import csr_matrix

# These options make the result depend on all four columns.
OPTIONS = {"min_rating": 3, "split": "leave_last"}
CLEAN_CSV = format_csv()
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def assert_all_columns_read(source, **options):
    split = load_with_options(source, **OPTIONS, **options)
    positive_rows = sorted((row for row in ROWS if row[2] >= 3), key=lambda row: row[3])
    assert get_pairs(split) == sorted((user, item) for user, item, *_ in positive_rows)
    assert get_pairs(split, "test") == sorted(
        {user: item for user, item, *_ in positive_rows}.items()
    )


def format_csv_with_dates(time_format):
    return format_csv([HEADER, *([*row[:3], row[3].strftime(time_format)] for row in ROWS)])


TEXT_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": format_csv(delimiter="\t"),
    "pipes": format_csv(delimiter="|"),
    "semicolons and decimal commas": format_csv(delimiter=";").replace(".", ","),
    "the same with no header": format_csv(ROWS, delimiter=";").replace(".", ","),
    "aligned with spaces": format_csv_with_dates("%Y%m%d").replace(",", "   ").replace("\n", " \n"),
    "movielens": format_csv(ROWS).replace(",", "::"),
    "recbole": format_csv(
        [["user_id:token", "item_id:token", "rating:float", "timestamp:float"], *ROWS],
        delimiter="\t",
    ),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "windows": format_csv(lineterminator="\r\n").encode("cp1252"),
    "utf-16": format_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "old mac": format_csv(lineterminator="\r"),
    "quotes": format_csv(quoting=csv.QUOTE_ALL),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "spaces before quotes": format_csv(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty rows": format_csv(
        [[], HEADER, *ROWS[:5], [], ["  "], [""] * 4, *ROWS[5:], ["", ""], []]
    ),
    "title": "Sales by customer and product\nExported,2024\n\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + format_csv(delimiter=";"),
    "comment and no header": "# ratings, 2024\n" + format_csv(ROWS),
    "totals": CLEAN_CSV + "Total,,123.5,\n",
    "other names": format_csv([["Customer ID", "movieId", "STARS", "Order Date"], *ROWS]),
    "reversed columns": format_csv(row[::-1] for row in [HEADER, *ROWS]),
    "row numbers": FRAME.to_csv(),
    "reviews": format_csv([[*HEADER, "review"], *([*row, 'a, "b"\nc'] for row in ROWS)]),
    "commas in reviews": format_csv(
        [[*HEADER, "x"], *([*row, "a\nb, c, d, e, f"] for row in ROWS)]
    ),
    "NUL in an unused cell": format_csv(
        [[*HEADER, "x"], [*ROWS[0], "\0"], *([*r, ""] for r in ROWS[1:])]
    ),
    "no final line end": CLEAN_CSV.rstrip(),
    **{
        time_format: format_csv_with_dates(time_format)
        for time_format in (
            "%d/%m/%Y",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M",
            "%b %d, %Y",
            "%d %B %Y",
            "%Y/%m/%d",
            "%Y-%m-%dT%H:%M:%S.%f+05:30",
        )
    },
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variant_gives_same_split_as_clean_file(tmp_path, variant):
    assert_all_columns_read(write_file(tmp_path / "data.csv", TEXT_VARIANTS[variant]))


def test_gzip_file_and_zip_archive_are_read(tmp_path):
    assert_all_columns_read(write_file(tmp_path / "data.csv.gz", gzip.compress(CLEAN_CSV.encode())))
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("export/data.csv", CLEAN_CSV)
        archive.writestr("__MACOSX/export/._data.csv", "x")
        archive.writestr("README.txt", "x")
    assert_all_columns_read(tmp_path / "data.zip")


def test_compressed_files_and_tar_archives_are_read(tmp_path):
    content = CLEAN_CSV.encode()
    write_file(tmp_path / "a.csv.bz2", bz2.compress(content))
    write_file(tmp_path / "a.csv.xz", lzma.compress(content))
    write_file(tmp_path / "a.csv.zst", pa.compress(content, "zstd", asbytes=True))
    write_file(tmp_path / "a.csv.lz4", pa.compress(content, "lz4", asbytes=True))
    json_lines = FRAME.to_json(orient="records", lines=True, date_format="iso").encode()
    write_file(tmp_path / "a.jsonl.zst", pa.compress(json_lines, "zstd", asbytes=True))
    write_file(tmp_path / "a.parquet.gz", gzip.compress(FRAME.to_parquet()))
    write_file(tmp_path / "a.parquet.gzip", FRAME.to_parquet(compression="gzip"))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write_file(tmp_path / "decompressed.csv.gz", content), "./export/data.csv")
    FRAME.to_feather(tmp_path / "a.feather")
    FRAME.to_orc(tmp_path / "a.orc")
    for path in tmp_path.iterdir():
        assert_all_columns_read(path)


@pytest.mark.parametrize("row_index", [0, 20])
@pytest.mark.parametrize(
    "review", ["x" * 3_000_000, 'a, "b"\n' * 20_000], ids=["line", "multiline"]
)
def test_long_cell_is_read(tmp_path, review, row_index):
    rows = [[*row, review if index == row_index else "a\nb"] for index, row in enumerate(ROWS)]
    assert_all_columns_read(
        write_file(tmp_path / "a.csv", format_csv([[*HEADER, "review"], *rows]))
    )


def test_archive_members_are_not_extracted_to_disk(tmp_path, monkeypatch):
    (working_directory := tmp_path / "inner").mkdir()
    monkeypatch.chdir(working_directory)
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("../outside.csv", CLEAN_CSV)
    assert_all_columns_read("data.zip")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data.zip", "inner"]


def test_parquet_and_json_lines_files_are_read(tmp_path):
    FRAME.to_parquet(tmp_path / "data.parquet")
    assert_all_columns_read(tmp_path / "data.parquet")
    lines = [json.dumps(dict(zip(HEADER, row, strict=True)), default=str) for row in ROWS]
    text = "\r\n\r\n".join(lines).replace('"user_id": "7"', '"user_id": 7')
    assert_all_columns_read(write_file(tmp_path / "data.jsonl", text.encode("utf-8-sig")))


def test_workbook_reader_skips_cover_sheet_and_title_rows(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About", "this export"])
    workbook.create_sheet("Empty")
    sheet = workbook.create_sheet("Ratings")
    for row in [["Ratings"], [], HEADER, *ROWS]:
        sheet.append([None, *(7 if cell == "7" else cell for cell in row)])
    workbook.save(tmp_path / "data.xlsx")
    assert_all_columns_read(tmp_path / "data.xlsx")
    assert_all_columns_read(tmp_path / "data.xlsx", sheet="Ratings")


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.astype("category"),
        FRAME.astype(object),
        FRAME.set_index(["user_id", "item_id"]),
        FRAME.set_index("timestamp"),
        FRAME.set_index("user_id", drop=False),
        pa.table(FRAME),
        pl.from_pandas(FRAME).lazy(),
        pl.from_pandas(FRAME).cast({"user_id": pl.Categorical, "item_id": pl.Categorical}),
        pl.from_pandas(FRAME).vstack(pl.from_pandas(FRAME).clear(1)),
    ],
)
def test_dataframe_variant_gives_same_split_as_clean_file(frame):
    assert_all_columns_read(frame)


def test_float_id_column_gives_integer_ids_and_counts_nulls():
    split = load_with_options(pd.DataFrame({"user": [1e15, None, 2.0], "item": ["a", "b", 3]}))
    assert get_pairs(split) == [("1000000000000000", "a"), ("2", "3")]
    assert split.steps[0].dropped == 1


def test_sparse_matrix_entries_are_read_as_ratings():
    matrix = csr_matrix(np.array([[0, 2, 5], [0, 0, 0], [-1, 0, 4]]))
    assert get_pairs(load_with_options(matrix)) == [("0", "1"), ("0", "2"), ("2", "2")]
    assert (
        get_pairs(load_with_options(matrix, min_rating=3))
        == get_pairs(load_with_options(matrix > 2))
        == [("0", "2"), ("2", "2")]
    )


@pytest.mark.parametrize("rating", [None, "ignore"])
def test_nan_matrix_entries_are_not_interactions(rating):
    matrix = csr_matrix(np.array([[np.nan, 2, 0], [-1, np.nan, 4]]))
    expected = [("0", "1"), ("1", "2")] + [("1", "0")] * (rating == "ignore")
    assert get_pairs(load_with_options(matrix, rating=rating)) == sorted(expected)


def test_options_override_column_encoding_and_time_format_detection(tmp_path):
    path = write_file(
        tmp_path / "a.csv", "Title\n" + format_csv([["wer", "was", "wie", "wann"], *ROWS])
    )
    assert_all_columns_read(path, user="wer", item="WAS", rating="3", time="wann")
    path = write_file(tmp_path / "b.csv", format_csv_with_dates("%Hh %j/%Y").encode("mac_roman"))
    assert_all_columns_read(path, encoding="mac_roman", time_format="%Hh %j/%Y")


def test_header_detection_ignores_value_that_matches_column_name(tmp_path):
    path = write_file(tmp_path / "a.csv", "who,what\nann,pen\nbo,book\n")
    assert get_pairs(load_with_options(path, header=True, user="1", item="2")) == [
        ("ann", "pen"),
        ("bo", "book"),
    ]


def test_load_split_keeps_text_ids_distinct_and_merges_repeated_pairs(tmp_path):
    path = write_file(tmp_path / "a.csv", "user,item\n007,a\n7,a\nNA,a\n7,b\n7,b\n7,b\n")
    assert get_pairs(load_with_options(path)) == [("007", "a"), ("7", "a"), ("7", "b"), ("NA", "a")]


def test_adjacency_reader_skips_user_without_items(tmp_path):
    write_file(tmp_path / "train.txt", "# user items\n0 1 2 3\n1 \n2 1  3 \n\n")
    write_file(tmp_path / "valid.txt", "0 4 5\n2 4 5\n")
    write_file(tmp_path / "test.txt", "0 6\n1 \n2 \n\n")
    split = load_with_options(tmp_path)
    assert split.user_ids.to_pylist() == ["0", "2"]
    assert get_pairs(split, "train") == [("0", "1"), ("0", "2"), ("0", "3"), ("2", "1"), ("2", "3")]
    assert split.valid.nnz == 4
    assert get_pairs(split, "test") == [("0", "6")]


@pytest.mark.parametrize("negative_label", ["0", "-1", "0.0", "FALSE", "no"])
def test_rows_with_nonpositive_label_are_dropped(tmp_path, negative_label):
    path = write_file(tmp_path / "a.csv", f"user,item,label\nu,a,1\nu,b,{negative_label}\n")
    assert (
        get_pairs(load_with_options(path))
        == get_pairs(load_with_options(path, min_rating=-5))
        == [("u", "a")]
    )
    assert len(get_pairs(load_with_options(path, rating="ignore"))) == 2


def test_item_names_align_with_item_ids(tmp_path):
    text = "user,product_id,product_name\nu,2,Tea\nv,2,Tea\nv,1,\nw,3,Jam\n"
    split = load_with_options(write_file(tmp_path / "a.csv", text))
    names = dict(zip(split.item_ids.to_pylist(), split.item_names.to_pylist(), strict=True))
    assert names == {"1": None, "2": "Tea", "3": "Jam"}
    assert (
        load_with_options(
            write_file(tmp_path / "b.csv", "user,item,name\n1,a,Ann\n2,a,Bo\n")
        ).item_names
        is None
    )
