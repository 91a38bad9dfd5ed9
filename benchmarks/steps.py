"""A training step as `arborec train` reports it: sampling, Lightning and the update included."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

lazy import scipy.sparse

from benchmarks.measuring import (
    call_in_subprocess,
    measure_command,
    measure_training,
    print_table_header,
    print_table_row,
)
lazy from arborec.datamodules.load import load_split

WARPREC_STEP = Path(__file__).parent / "peers/warprec_step.py"
# Each fit takes a few steps. With `refit`, the reported ones are on the data's whole train part.
SHORT = {"recipe": "paper", "epochs": 1, "batch_size": 4096, "valid_users": 100, "refit": True}
SHAPE = {"backbone.dim": 64, "backbone.layers": 3}


class Method(NamedTuple):
    flags: dict[str, Any]
    in_warprec: str | None
    """WarpRec's same or nearest model."""


def _build_lightgcn_flags(ssl: str) -> dict[str, Any]:
    return SHAPE | {"backbone": "lightgcn", "ssl": ssl}


METHODS = {
    "LightGCN": Method(_build_lightgcn_flags("none"), "LightGCN"),
    "LightGCN++": Method(SHAPE | {"backbone": "lightgcnpp"}, "LightGCNpp"),
    "NGCF": Method(SHAPE | {"backbone": "ngcf"}, "NGCF"),
    "NTCF": Method(SHAPE | {"backbone": "ntcf"}, "NGCF"),
    "SimGCL": Method(_build_lightgcn_flags("simgcl"), "SimGCL"),
    "XSimGCL": Method(_build_lightgcn_flags("xsimgcl"), "XSimGCL"),
    "NLGCL": Method(_build_lightgcn_flags("nlgcl"), None),
    "LightGCL": Method(_build_lightgcn_flags("lightgcl"), None),
    "RecDCL": Method(_build_lightgcn_flags("recdcl"), "RecDCL"),
    "NTCF + SimGCL": Method(SHAPE | {"backbone": "ntcf", "ssl": "simgcl"}, None),
    "NGCF + SimGCL": Method(SHAPE | {"backbone": "ngcf", "ssl": "simgcl"}, None),
    "HRCF": Method({"backbone": "hrcf", "batch_size": 10_000}, None),
    "HRCF + SimGCL": Method({"backbone": "hrcf", "ssl": "simgcl", "batch_size": 10_000}, None),
}


def measure_step(scratch: Path, flags: dict[str, Any]) -> tuple[float, float]:
    """Milliseconds, and the whole command's peak gigabytes."""
    steps = 3 if flags.get("ssl") == "lightgcl" else 20
    _, seconds, cost = measure_training(
        scratch, SHORT | {"trainer.limit_train_batches": steps} | flags
    )
    return 1000 * seconds["step"], cost.gigabytes


def benchmark_steps(flags: Namespace, scratch: Path) -> None:
    columns = "Method", "Arborec (ms)", "Peak (GB)", "WarpRec (ms)", "Peak (GB)", "Ratio"
    print_table_header(f"Training step on {Path(flags.data).name}", *columns)
    call_in_subprocess(_save_train, flags.data, matrix := scratch / "train.npz")
    for name in flags.methods or METHODS:
        method, peer = METHODS[name], ["", "", ""]
        milliseconds, peak = measure_step(scratch, {"data": flags.data} | method.flags)
        if flags.warprec and method.in_warprec:
            cost = measure_command(
                flags.warprec, WARPREC_STEP, matrix, method.in_warprec, cwd=scratch
            )
            peer_milliseconds = 1000 * float(cost.output.split()[-1])
            peer = [
                f"{peer_milliseconds:.0f}",
                f"{cost.gigabytes:.1f}",
                f"{peer_milliseconds / milliseconds:.1f}x",
            ]
        print_table_row(name, f"{milliseconds:.0f}", f"{peak:.2f}", *peer)


def _save_train(data: str, path: Path) -> None:
    scipy.sparse.save_npz(path, load_split(data).merge_splits("train", "valid"))
