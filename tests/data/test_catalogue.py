"""The catalogue, downloaded from a loopback server that serves small files in each layout."""

import hashlib
import io
import json
import os
import threading
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from samples import format_csv, get_pairs, load_with_options, write_file

from arborec.datamodules import download
from arborec.datamodules.catalogue import CATALOGUE
from arborec.errors import ArborecError

# Dense enough for every filter; user 40 rates low, and user 41 has one row.
RATINGS = [
    (f"{u}", f"{i}", 5.0 if u < 40 else 2.0, 10**9 + i) for u in range(41) for i in range(25)
]
RATINGS.append(("41", "0", 5.0, 10**9))
RECBOLE_HEADER = ["user_id:token", "item_id:token", "rating:float", "timestamp:float"]


def create_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def format_adjacency(items):
    item_lists = ([user, *((user + item) % 25 for item in items)] for user in range(40))
    return format_csv(item_lists, delimiter=" ").encode()


def format_reviews(rows):
    keys = ("user_id", "business_id", "stars")
    return "\n".join(json.dumps({**dict(zip(keys, r, strict=False)), "text": "é"}) for r in rows)


PINTEREST_TSV = format_csv(
    [row[:2] for row in [RECBOLE_HEADER, *RATINGS] if row[0] != "40"], delimiter="\t"
)
SERVED_FILES = {
    **{
        f"ratings_{n}.csv": format_csv(RATINGS).encode()
        for n in ("Kindle_Store", "CDs_and_Vinyl", "Books")
    },
    "pinterest.zip": create_zip({"pinterest.inter": PINTEREST_TSV}),
    "yelp.zip": create_zip(
        {"yelp.inter": format_csv([RECBOLE_HEADER, *RATINGS], delimiter="\t"), "yelp.item": ""}
    ),
    "ml-1m.zip": create_zip(
        {"ml-1m/ratings.dat": format_csv(RATINGS[:-1]).replace(",", "::"), "ml-1m/users.dat": ""}
    ),
    "train.txt": format_adjacency(range(20)),
    "test.txt": format_adjacency(range(20, 25)),
}


class MockFileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = SERVED_FILES[self.path.rpartition("/")[2]]
        if self.server.unavailable_count >= len(self.server.requests):
            self.send_error(503)
            return
        is_forbidden = (
            self.server.failure_mode == "first mirror forbidden" and self.path.startswith("/0/")
        )
        self.send_response(
            403 if is_forbidden else 404 if self.server.failure_mode == "missing" else 200
        )
        if self.server.failure_mode != "truncated without length":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.server.failure_mode == "corrupt":
            content = content[::-1]
        self.wfile.write(
            content[:-30] if self.server.failure_mode.startswith("truncated") else content
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Redirect each catalogue URL to a loopback server, and update its checksum."""
    monkeypatch.setenv("ARBOREC_CACHE", str(tmp_path))
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0.001, 0.001))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), MockFileHandler) as server:
        server.requests, server.failure_mode, server.unavailable_count = [], "", 0

        def redirect_to_server(remote):
            if remote.checksum:
                algorithm = remote.checksum.split(":")[0]
                digest = hashlib.new(algorithm, SERVED_FILES[remote.name]).hexdigest()
                remote = remote._replace(checksum=f"{algorithm}:{digest}")
            host = f"http://127.0.0.1:{server.server_port}"
            urls = tuple(f"{host}/{n}/{remote.name}" for n in range(len(remote.urls)))
            return remote._replace(urls=urls)

        for name, entry in list(CATALOGUE.items()):
            if name != "grocery":
                files = tuple(map(redirect_to_server, entry.files))
                monkeypatch.setitem(CATALOGUE, name, replace(entry, files=files))
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - {"grocery", "yelp2020"}))
def test_data_set_is_downloaded_once_and_matches_expected_split_sizes(name, server, caplog):
    split = load_with_options(name)
    assert split.train.shape == (40, 25)
    counts_per_user = (21, 2, 2) if name in ("kindle", "pinterest", "yelp", "ml-1m") else (18, 2, 5)
    assert (split.train.nnz, split.valid.nnz, split.test.nnz) == tuple(
        40 * n for n in counts_per_user
    )
    assert "This copy has 40 users, 25 items and 1,000 rows; published:" in caplog.text
    assert load_with_options(name).fingerprint == split.fingerprint
    assert len(server.requests) == len(CATALOGUE[name].files)


def test_options_override_catalogue_filter(caplog):
    assert load_with_options("kindle", min_rating=1, core=1).train.shape == (42, 25)
    assert "published" not in caplog.text


@pytest.mark.parametrize("name", ["kindle", "pinterest"])
@pytest.mark.parametrize(
    "failure_mode", ["truncated", "truncated without length", "corrupt", "missing"]
)
def test_failed_download_leaves_no_file_and_reports_url_and_path(
    name, failure_mode, server, tmp_path
):
    server.failure_mode, (remote,) = failure_mode, CATALOGUE[name].files
    with pytest.raises(ArborecError) as error:
        load_with_options(name)
    assert f"{remote.urls[0]} at {tmp_path / name / remote.name}" in str(error.value)
    assert not list((tmp_path / name).iterdir())
    server.failure_mode = ""
    assert load_with_options(name).train.shape == (40, 25)


def test_download_falls_back_to_mirror_or_instructions_on_403(server):
    server.failure_mode = "first mirror forbidden"
    assert load_with_options("ml-1m").train.shape == (40, 25)
    assert server.requests == ["/0/ml-1m.zip", "/1/ml-1m.zip"]
    with pytest.raises(ArborecError, match=r"(?s)403.*RecSysDatasets"):
        load_with_options("yelp")


def test_download_retries_a_limited_number_of_times_on_503(server):
    server.unavailable_count = 5
    with pytest.raises(ArborecError, match="503"):
        load_with_options("kindle")
    assert len(server.requests) == 3
    assert load_with_options("kindle").train.shape == (40, 25)


def test_concurrent_fetches_download_once_with_umask_permissions(server):
    previous_umask = os.umask(0o027)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(
                pool.map(download.fetch_files, ["kindle"] * 4, [CATALOGUE["kindle"].files] * 4)
            )
    finally:
        os.umask(previous_umask)
    assert len(server.requests) == 1
    assert {path.stat().st_mode & 0o777 for (path,) in results} == {0o640}


def test_cached_file_is_not_replaced_and_repeats_count_toward_core(server, tmp_path, caplog):
    text = format_csv([("u", "i", 5, 10**9)] * 5)
    path = write_file(tmp_path / "kindle" / "ratings_Kindle_Store.csv", text)
    assert get_pairs(load_with_options("kindle")) == [("u", "i")]
    assert "differs from the published file" in caplog.text
    assert path.read_text() == text and not server.requests


def test_yelp2020_requires_manual_download_and_applies_hgcf_filter(server, tmp_path):
    path = tmp_path / "yelp2020" / "yelp_academic_dataset_review.json"
    with pytest.raises(ArborecError, match="2020 edition") as error:
        load_with_options("yelp2020")
    assert str(path) in str(error.value) and not server.requests

    sampled_rows = (
        np.random.default_rng(0).random((1500, 3)) ** (2, 5, 0.5) * (60, 150, 6)
    ).astype(int)
    write_file(path, format_reviews(sampled_rows.tolist()))
    rows = [(str(user), str(item)) for user, item, stars in sampled_rows if stars >= 4]
    for column_index, min_count, distinct in ((0, 10, False), (1, 10, False), (0, 5, True)):
        rows = set(rows) if distinct else rows
        row_counts = Counter(row[column_index] for row in rows)
        rows = [row for row in rows if row_counts[row[column_index]] >= min_count]
    assert get_pairs(load_with_options("yelp2020")) == sorted(rows)


def test_bundled_grocery_data_matches_published_counts(caplog):
    split = load_with_options("grocery")
    assert split.merge_splits("train", "valid", "test").nnz == 96_480
    assert split.train.shape == (1_686, 3_857)
    assert split.item_names.null_count < 40 and not caplog.text
    assert CATALOGUE["grocery"].files.stat().st_size < 10**6
