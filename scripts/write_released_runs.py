"""Write the small runs that every later release must load, and their expected recommendations.

Run it once for each new format, with that release installed:
python scripts/write_released_runs.py tests/released/format_N
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pytorch_lightning import Callback

import arborec
from arborec.errors import Interrupted

TRAIN_OPTIONS = {"data": "clicks.csv", "epochs": 6, "batch_size": 40, "validate_every": 1}
METHODS = {
    "ntcf": {"backbone": {"name": "ntcf", "dim": 3, "layers": 1}, "ssl": "simgcl"},
    "hrcf": {"backbone": {"name": "hrcf", "dim": 3, "layers": 2}, "final": True},
}
ORDERS_DATA = {"name": "orders.csv", "min_rating": 2, "core": 2}
AUTO_OPTIONS = {
    "backbone": {"name": "lightgcn", "dim": 4, "layers": 1},
    "epochs": 20,
    "batch_size": 40,
}


class StopMidEpoch(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (3, 1):
            signal.raise_signal(signal.SIGTERM)


def write_logs() -> None:
    """`clicks.csv` has only ids and names. `orders.csv` and its two weeks add ratings and dates."""
    generator = np.random.default_rng(0)
    users, items = np.nonzero(generator.random((20, 24)) < 0.4)
    rows = [f"{user:03},{item}.0,Item {item}" for user, item in zip(users, items, strict=True)]
    Path("clicks.csv").write_text("\n".join(["user,item,title", *rows, ""]))
    # Each file adds one user and one item. Users prefer the items of their own parity.
    for index, (name, row_count) in enumerate({"orders": 400, "week_1": 40, "week_2": 40}.items()):
        users = generator.integers(24 + index, size=row_count)
        items = 2 * generator.integers(16 + index, size=row_count) + users % 2
        ratings = generator.integers(1, 6, size=row_count)
        days = (7 * index + generator.integers(7, size=row_count)).astype("timedelta64[D]")
        dates = np.datetime64("2024-03-01") + days
        rows = map("u{0},i{1},{2},{3},Item {1}".format, users, items, ratings, dates, strict=True)
        Path(f"{name}.csv").write_text("\n".join(["user,item,rating,date,title", *rows, ""]))


def write_runs() -> None:
    runs = {
        name: arborec.train(out=name, **TRAIN_OPTIONS | flags) for name, flags in METHODS.items()
    }
    runs["auto"] = arborec.auto(ORDERS_DATA, out="auto", final=True, **AUTO_OPTIONS)
    runs["updated_auto"] = arborec.update("auto", "week_1.csv", out="updated_auto")
    arborec.train(out="base", **TRAIN_OPTIONS | METHODS["ntcf"] | {"data": ORDERS_DATA})
    runs["updated"] = arborec.update("base", "week_1.csv", out="updated")
    shutil.rmtree("base")  # an updated run must not depend on its predecessor
    runs["ease"] = arborec.train("clicks.csv", baseline="ease", out="ease")
    with suppress(Interrupted):
        arborec.train(out="stopped", callbacks=[StopMidEpoch()], **TRAIN_OPTIONS | METHODS["ntcf"])

    recommendations = {}
    for name, run in runs.items():
        history = ["i1", "i3"] if name.startswith(("auto", "updated")) else ["1.0", "2.0"]
        tables = {
            "recommend": run.recommender.recommend(k=3),
            "for_history": run.recommender.for_history(history, k=3),
            "similar": run.recommender.similar(history[0], k=3),
        }
        recommendations[name] = {query: t["item"].to_pylist() for query, t in tables.items()}
    Path("lists.json").write_text(json.dumps(recommendations) + "\n")
    for file in (*Path().glob("*/config.yaml"), *Path().glob("*/update.json")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        write_logs()
        write_runs()
        shutil.copytree(temporary_directory, target, ignore=shutil.ignore_patterns("diagnostics"))
