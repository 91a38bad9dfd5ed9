"""Recall of cold-start users, who are withheld from training and folded in from their history.

python -m benchmarks.new_users DATA OUT [EPOCHS]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import arborec
from arborec.datamodules.export import write_split
from arborec.datamodules.load import load_split
from arborec.datamodules.split import SPLIT_NAMES, Split
from benchmarks.measuring import print_table_header, print_table_row


def compute_recall(recommendations: list[list[str]], targets: list[set[str]]) -> float:
    return np.mean(
        [
            len(t.intersection(items)) / len(t)
            for items, t in zip(recommendations, targets, strict=True)
        ]
    )


def write_split_without_users(split: Split, users: np.ndarray, directory: Path) -> Path:
    """Write `split` to `directory` without the rows of `users`, unless it already exists."""
    kept = np.setdiff1d(np.arange(len(split.user_ids)), users)
    matrices = {name: getattr(split, name)[kept] for name in SPLIT_NAMES}
    if not directory.exists():
        write_split(replace(split, user_ids=split.user_ids.take(kept), **matrices), directory)
    return directory


def main(data: str, out: str, epochs: str = "100") -> None:
    split = load_split(data)
    test_users = np.flatnonzero(np.diff(split.test.indptr))
    withheld = np.random.default_rng(0).choice(test_users, len(test_users) // 10, replace=False)
    users = split.user_ids.take(withheld).to_pylist()
    train, valid, test = (
        [set(split.item_ids.take(matrix[[user]].indices).to_pylist()) for user in withheld]
        for matrix in (split.train, split.valid, split.test)
    )
    sources = {
        "all": data,
        "withheld": write_split_without_users(split, withheld, Path(out, "data")),
    }
    print_table_header(
        "Recall@20 of a tenth of the users", "Backbone", "Trained on", "From history", "Kept"
    )
    for backbone in ("lightgcn", "ntcf", "hrcf"):
        runs = {name: Path(out, f"{backbone}-{name}") for name in sources}
        for name, run in runs.items():
            if not run.exists():
                arborec.train(sources[name], backbone=backbone, epochs=epochs, out=run)
        full_recommender, cold_start_recommender = map(arborec.Recommender.load, runs.values())
        trained = [full_recommender.recommend(user, 20, exclude="fitted") for user in users]
        folded_in = [
            cold_start_recommender.for_history(h, 20, deny=v)
            for h, v in zip(train, valid, strict=True)
        ]
        scores = [
            compute_recall([t["item"].to_pylist() for t in tables], test)
            for tables in (trained, folded_in)
        ]
        print_table_row(
            backbone, *(f"{score:.4f}" for score in scores), f"{scores[1] / scores[0]:.0%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
