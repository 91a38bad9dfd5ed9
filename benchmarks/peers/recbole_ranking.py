"""Prints the seconds that RecBole takes to rank all items for all test users, at width 64.

python recbole_ranking.py DIRECTORY, where DIRECTORY contains train.tsv, valid.tsv and test.tsv.
Runs in RecBole's own environment, and writes into the working directory.
"""

import sys
import time
from pathlib import Path

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.general_recommender import BPR
from recbole.trainer import Trainer

SPLIT_NAMES = ["train", "valid", "test"]
USERS_PER_BLOCK = (64, 512)


def main(directory: Path) -> None:
    Path("bench").mkdir(exist_ok=True)
    for split_name in SPLIT_NAMES:
        rows = (directory / f"{split_name}.tsv").read_text().partition("\n")[2]
        Path(f"bench/bench.{split_name}.inter").write_text("user_id:token\titem_id:token\n" + rows)
    options = {"data_path": ".", "benchmark_filename": SPLIT_NAMES, "use_gpu": False}
    options |= {"metrics": ["Recall", "NDCG"], "topk": [10, 20, 50], "valid_metric": "NDCG@10"}
    config = Config("BPR", "bench", config_dict=options)
    dataset, seconds = create_dataset(config), []
    for user_count in USERS_PER_BLOCK:
        config["eval_batch_size"] = user_count * dataset.item_num
        train, _, test = data_preparation(config, create_dataset(config))
        trainer = Trainer(config, BPR(config, train.dataset))
        start = time.perf_counter()
        trainer.evaluate(test, load_best_model=False)
        seconds.append(time.perf_counter() - start)
    print(min(seconds))


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
