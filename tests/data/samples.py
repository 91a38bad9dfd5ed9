"""Sample rows and helpers for the data tests."""

import csv
import io
import random
from datetime import datetime, timedelta

from arborec.datamodules.load import load_split
from arborec.datamodules.options import DataSettings

HEADER = ["user_id", "item_id", "rating", "timestamp"]
USERS = ["007", "7", "NA", "Zoë", "null", "1e3"]


def _generate_rows():
    rng, start = random.Random(0), datetime(2024, 1, 1, 8, 30)
    days = iter(rng.sample(range(500), 36))
    return [
        [user, f"p{item}", rng.choice([1.5, 3.5, 4.0, 5.0]), start + timedelta(next(days))]
        for user in USERS
        for item in rng.sample(range(9), 6)
    ]


ROWS = _generate_rows()


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load_with_options(source, **options):
    return load_split(source, DataSettings.parse(options, "data."))


def get_pairs(split, *split_names):
    """Return the sorted (user id, item id) pairs of `split_names`, including repeats."""
    users, items = split.user_ids.to_pylist(), split.item_ids.to_pylist()
    id_pairs = []
    for split_name in split_names or ("train", "valid", "test"):
        entries = getattr(split, split_name).tocoo()
        for user, item, count in zip(entries.row, entries.col, entries.data, strict=True):
            id_pairs += [(users[user], items[item])] * int(count)
    return sorted(id_pairs)
