"""Invalid or ambiguous input must raise an error that names the cause."""

import gzip
import io
import sys
import tarfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from samples import HEADER, ROWS, format_csv, load_with_options, write_file
from scipy.sparse import eye_array

from arborec.datamodules import limits
from arborec.datamodules.readers.values import NoRowsError
from arborec.errors import ArborecError

TIME_SPLIT_OPTIONS = {"split": "user_time"}
INVALID_FILE_CASES = [
    ("a.csv", "", {}, "is empty"),
    ("a.csv", "user,item\n", {}, "no rows"),
    ("a.csv", "user,item\nu,\n,i\n", {}, "no rows with both"),
    ("a.csv", "Title\nuser,item\nu,i\n\nu,j,k\n", {}, "line 5: expected 2 cells, found 3"),
    ("a.csv", 'user,item,note\nu,i,"a\nb"\nu\n', {}, "line 4: expected 3 cells, found 1"),
    ("a.csv", 'user,item,note\nu,i,"open\nu,j,x\nv,j,y\n', {}, "line 2: a quote"),
    ("a.csv", "user,item\nu,i\nuser,item\nv,i\n", {}, "line 3: repeated header"),
    ("a.csv", "user,item,rating\n,i,?\n\nu,j,good\n", {}, "line 4: the rating 'good'"),
    ("a.csv", "user,item,rating\nu,j,nan\n", {}, "line 2: the rating 'nan'"),
    ("a.csv", "user,item,rating\nu,j,\n", {}, "--data.rating ignore"),
    ("a.csv", "user;item;rating\nu;j;1,234\n", {"min_rating": 2}, "thousands comma"),
    ("a.csv", "user,item\nu,i\n", {"min_rating": 3}, "no rating column.*--data.rating"),
    ("a.csv", "user,item\nu,i\n", TIME_SPLIT_OPTIONS, "no time column.*--data.time"),
    ("a.csv", "user,item\nu,i\n", {"item": "sku"}, "'sku' does not exist"),
    ("a.csv", "user,item\nu,i\n", {"item": "user"}, "no user column"),
    ("a.csv", "user,item,sku\nu,i,j\n", {}, r"'item' or 'sku'.*--data.item.*\n.*\n  u \| i \| j"),
    ("a.csv", "who,what\n1,2\n3,4\n", {}, "--data.user and --data.item"),
    ("a.csv", "ann,tea\nbo,jam\n", {}, "--data.header"),
    ("a.csv", "0,51,702\n1,52,703\n", {}, "no names.*--data.user"),
    (
        "a.csv",
        "user,item,date\nu,i,1/2/2024\nu,j,2/1/2024\n",
        TIME_SPLIT_OPTIONS,
        "day or the month first",
    ),
    (
        "a.csv",
        "user,item,date\nu,i,2024-01-02\nu,j,soon\n",
        TIME_SPLIT_OPTIONS,
        "line 3: the time 'soon'",
    ),
    ("a.csv", "user,item\nu,i\n", {"encoding": "klingon"}, "--data.encoding klingon"),
    ("a.csv", "user,item\nu,i\n".encode("utf-16-le"), {}, "--data.encoding"),
    ("a.txt", "1 2 5\n2 3 4\n3 3 1\n", {}, "--data.layout"),
    ("a.txt", "1\t2 5 6\n2\t3 4\n", {}, "--data.layout"),
    ("a.txt", "Some words about\nnothing much at all\n", {}, "--data.layout"),
    ("a.txt", "1 2 5\n2 3\n", {"min_rating": 3}, "adjacency list, with no ratings"),
    ("a.csv.gz", gzip.compress(format_csv().encode())[:-20], {}, "cannot read a.csv.gz"),
    (
        "a.tsv",
        'user\titem\tt\nu\ti\t"a\nv\tj\tb\nw\tk\t12"\n',
        {},
        "line 2: a quote.*line 4.*3 rows",
    ),
    ("a.csv", 'user,item,t\nu,i,x\nv,j,"a\nw,i,12"\n', {}, "line 3: a quote opens here"),
    ("a.csv", 'user,item\nu,i\nv,"a\nu,b\nw,c,d\nx,12"\n', {}, "line 3: a quote.*line 6"),
    ("a.csv", 'user,item\nu,"a\nu,b\nw,12"\n', {}, "line 2: a quote opens here"),
    ("a.csv", 'user,item\n1,"[3, 4]"\n2,[5]\n', {"layout": "table"}, "'item' holds lists"),
    ("a.tsv", "user\titem\n1\t['a' 'b']\n2\t['c']\n", {}, "holds lists.*explode"),
    ("a.csv", "user,item\n1,i3|i4\n2,i5|i6\n", {}, "item cells look like lists"),
    ("a.csv", "user,item\n1,3 4\n2,5 6 7\n", {"layout": "table"}, "lists, such as '3 4'"),
    ("a.csv", "1 2 5,10\n2 3 4,11\n", {}, "user cells look like lists"),
    ("a.csv", "user,item\nu,é\nv,".encode() + b"\xe9\n", {}, "line 3: byte 0xe9 is not valid"),
    ("a.csv", b"user,item\nv,\xc3\n" + "u,ł\n".encode(), {}, "line 2: byte 0xc3 is not valid"),
    ("a.arff", "% note\n\n@RELATION a\n@DATA\n1,2\n", {}, "an ARFF file"),
    ("a.mtx", "%%MatrixMarket matrix\n2 2 1\n1 1 1\n", {}, "a Matrix Market file"),
    ("a.db", b"SQLite format 3\0\xff", {}, "an SQLite database"),
    ("a.csv", b"PK\3\4\0\0", {}, "the suffix .xlsx"),
    ("a.csv.xz", b"\xfd7zXZ\0" + b"x" * 30, {}, "cannot read a.csv.xz"),
    ("a.tar.gz", "user,item\n", {}, "cannot read .*a.tar.gz"),
    ("a.json", "[" * 200_000, {}, "a.json"),
    ("a.zip", "user,item\n", {}, "not a complete zip"),
    ("a.xlsx", "user,item\n", {}, "cannot read a.xlsx"),
    ("a.parquet", "user,item\n", {}, "cannot read a.parquet"),
    ("a.jsonl", '{"user": 1, "item": 2}\n\n{"user": 1,\n', {}, "line 3: expected one JSON object"),
    ("a.jsonl", '{"user": 1, "item": [2, 3]}\n', {}, "line 1: 'item' holds more than one"),
    ("a.jsonl", '\n{"user": 1, "item": 2, "stars": "x"}\n', {}, "line 2: the rating 'x'"),
    (
        "a.csv",
        format_csv(),
        {"min_rating": 6},
        "after the step 'below --data.min_rating 6'.*36 rows",
    ),
    ("a.csv", format_csv(), {"core": 7}, "after the step 'outside --data.core 7'"),
    ("a.csv", "user,item,time\nu,i,5\nu,j,5\n", {"split": "global_time"}, "share one time"),
]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    INVALID_FILE_CASES,
    ids=[case[-1] for case in INVALID_FILE_CASES],
)
def test_invalid_file_raises_error_that_names_cause(tmp_path, name, content, options, message):
    with pytest.raises(ArborecError, match=message):
        load_with_options(write_file(tmp_path / name, content), **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gowala", "not a file.*gowalla"),
        ("", "not a file"),
        ([("u", "i")], "cannot read a list"),
        (pd.DataFrame({"user": [], "item": []}), "no rows"),
        (pd.DataFrame({"user": [2.0**60], "item": [1]}), "row 1.*lost digits"),
        (pd.DataFrame({"user": [1], "item": [[1, 2]]}), "row 1: the item .* more than one value"),
    ],
)
def test_invalid_source_raises_error_that_names_cause(source, message):
    with pytest.raises(ArborecError, match=message):
        load_with_options(source)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a.csv", "b.csv"], {}, "a.csv, b.csv.*--data.member"),
        (["train.csv", "valid.csv"], {}, "needs train.* and test"),
        (["train.csv", "train.tsv", "test.csv"], {}, "several files for the train split"),
        (["train.csv", "test.csv"], {"core": 2}, "--data.core does not apply"),
        (["train.csv", "test.csv"], {"split": "random"}, "--data.split does not apply"),
        (["train.csv", "test.csv"], {}, "check that the files differ"),
    ],
)
def test_invalid_directory_raises_error_that_names_cause(tmp_path, names, options, message):
    for name in names:
        write_file(tmp_path / name, format_csv())
    with pytest.raises(ArborecError, match=message):
        load_with_options(tmp_path, **options)


def test_workbook_reader_raises_error_on_ambiguous_sheet_or_missing_extra(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("Later")):
        sheet.append(HEADER)
        sheet.append(ROWS[0])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(ArborecError, match=r"'Later'.*--data.sheet"):
        load_with_options(tmp_path / "a.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ArborecError, match=r"\.\[excel\]"):
        load_with_options(tmp_path / "a.xlsx")


@pytest.mark.parametrize("text", ["\x1b[2J,b\n\x1b[2J\n", "user,item,rating\nu,i,\x1b[2J\n"])
def test_error_messages_escape_terminal_control_codes(tmp_path, text):
    with pytest.raises(ArborecError) as error:
        load_with_options(write_file(tmp_path / "a.csv", text))
    assert "\x1b" not in str(error.value)


def test_empty_source_raises_no_rows(tmp_path):
    openpyxl.Workbook().save(tmp_path / "sheet.xlsx")
    pd.DataFrame().to_parquet(tmp_path / "table.parquet")
    contents = {"a.parquet": b"", "a.json": "[]", "a.csv.gz": gzip.compress(b""), "a.jsonl": "\n"}
    for name, content in contents.items():
        write_file(tmp_path / name, content)
    for source in (*tmp_path.iterdir(), pd.DataFrame()):
        with pytest.raises(NoRowsError):
            load_with_options(source)


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.csv", "user,item,review\nu,i,@\n"), ("a.jsonl", '{"user": 1, "item": 2, "review": "@"}')],
)
def test_row_over_size_limit_is_rejected(tmp_path, name, template):
    text = template.replace("@", "x" * (limits.MAX_ROW_BYTES + 1))
    with pytest.raises(ArborecError, match="limit of 16 MiB per row"):
        load_with_options(write_file(tmp_path / name, text))


def test_decompressed_size_is_checked_against_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "get_host_memory_limit", lambda: 1e6)
    record = b'{"user": 1, "item": 2}'
    write_file(tmp_path / "a.json.gz", gzip.compress(b"[" + b",".join([record] * 9000) + b"]"))
    write_file(tmp_path / "a.jsonl.gz", gzip.compress(b"\n".join([record] * 20_000)))
    titles = ["short"] * 300 + ["x" * 2000] * 300
    table = pa.table({"user": range(600), "item": range(600), "title": titles})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("a.csv")
        member.size = 10**6
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    for path in tmp_path.iterdir():
        with pytest.raises(ArborecError, match="GB of memory"):
            load_with_options(path)


def test_workbook_with_distant_cell_is_rejected_unless_cell_is_empty(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (HEADER, *ROWS):
        workbook.active.append(row)
    workbook.active["XFD1000"].number_format = workbook.active["A9000"].number_format = "0.00"
    workbook.save(path)
    assert load_with_options(path).train.shape == (6, 9)
    workbook.active["XFD1000"] = workbook.active["A9000"] = "x"
    workbook.save(path)
    with pytest.raises(ArborecError, match=r"row 9000 and column XFD.*limit of 20,000,000"):
        load_with_options(path)


def test_input_over_memory_or_row_limit_is_rejected(tmp_path, monkeypatch):
    text = b"user,item\n" + b"u,i\n" * 100_000
    monkeypatch.setattr(limits, "get_host_memory_limit", lambda: 1e6)
    csv_path, gzip_path = (
        write_file(tmp_path / "a.csv", text),
        write_file(tmp_path / "a.gz", gzip.compress(text)),
    )
    for source in (csv_path, gzip_path, eye_array(20_000)):
        with pytest.raises(ArborecError, match="GB of memory"):
            load_with_options(source)
    with pytest.raises(ArborecError, match="32-bit"):
        limits.check_load_memory("a.parquet", row_count=2**31)


def test_invalid_byte_in_json_lines_error_names_line(tmp_path):
    record = '{"user": "u", "item": "é"}\n'
    path = write_file(tmp_path / "a.jsonl", record.encode() * 900 + record.encode("cp1252"))
    with pytest.raises(ArborecError, match="line 901: byte 0xe9"):
        load_with_options(path)
