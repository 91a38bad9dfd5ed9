"""Runs as two `torchrun` nodes, or in one process. Each rank saves its results."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Callback
from scipy.sparse import csr_array

import arborec
from arborec import distributed
from arborec.evaluation.protocol import HeldOut
from arborec.testing import generate_planted_graph

# One full run per objective and backbone family. `on_three_processes` has every pair.
PAIRS = [("ntcf", ssl) for ssl in ("simgcl", "recdcl", "lightgcl")]
PAIRS += [("hrcf", "xsimgcl"), ("hrcf", "nlgcl"), ("lightgcn", "none"), ("impgcn", "simgcl")]
CASES = {f"{backbone}-{ssl}": {"backbone": backbone, "ssl": ssl} for backbone, ssl in PAIRS}
CASES |= {
    "softmax": {"loss": "softmax"},
    "neumf": {"baseline": "neumf", "baseline.dropout": 0},
    "ultragcn": {"baseline": "ultragcn"},
}


class GradientRecorder(Callback):
    gradients = None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        shards = getattr(trainer.strategy, "shards", None)
        self.is_sharded = (
            shards is not None and shards.embedding_table.shape[1] < shards.layout.width
        )
        self.gradients = self.gradients or [
            shards.gather_full(w.grad) if shards and w is shards.embedding_table else w.grad.clone()
            for w in module.parameters()
            if w.requires_grad
        ]

    def on_train_end(self, trainer, module):
        self.weights = trainer.strategy.lightning_module_state_dict()


def evaluate_fixed_scores(user_count, world_size):
    """Recall@1 is 1 for the first user and 0 for the others."""
    scores = torch.tensor([[3.0, 2, 1], [1, 3, 2], [1, 3, 2]])
    targets, seen = csr_array(np.tile([1, 0, 0], (user_count, 1))), csr_array((user_count, 3))
    held_out = HeldOut(targets, seen, seen)
    with distributed.distribute_rows(int(os.environ.get("RANK", 0)), world_size):
        return held_out.evaluate_ranking(
            lambda rows: scores[rows], [1], ["coverage", "gini"]
        ).scores


def run_cases(directory, node_count):
    trainer = {"precision": "64-true", "accelerator": "cpu", "num_nodes": node_count}
    closed_form_run = arborec.train(
        generate_planted_graph(), baseline="chebycf", trainer=trainer, out=directory / "filter"
    )
    # A last batch of one triple leaves one rank without a row.
    batch_size = closed_form_run.metrics["data"]["train"] - 1
    results = {
        "three users": evaluate_fixed_scores(3, node_count),
        "one user": evaluate_fixed_scores(1, node_count),
    }
    results["filter"] = closed_form_run.metrics["test"]
    for name, flags in CASES.items():
        recorder = GradientRecorder()
        common_options = {"epochs": 2, "batch_size": batch_size, "trainer": trainer}
        run = arborec.train(
            generate_planted_graph(),
            out=directory / name,
            callbacks=[recorder],
            **flags | common_options,
        )
        results[name] = {
            "gradients": recorder.gradients,
            "weights": recorder.weights,
            "test": run.metrics["test"],
        }
        results[name, "is_sharded"] = recorder.is_sharded
    return results


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    torch.save(run_cases(directory, node_count=2), directory / f"rank{os.environ['RANK']}.pt")
