import json

import pytest
import torch
from torch.testing import assert_close

from arborec.config.run import RunConfig
from arborec.sharding import get_unshardable_reason
from tests.graphs import make_random_graph
from tests.run_helpers import start_python, wait_for_exit
from tests.runs.on_three_processes import CASES, FIT_BACKBONES, fit_and_test

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def sharded_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("three")
    single_device_results = {name: fit_and_test(name, directory, 1) for name in FIT_BACKBONES}
    launch_flags = "--nproc-per-node=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    script = "-m", "tests.runs.on_three_processes"
    launcher = "-m", "torch.distributed.run", *launch_flags.split(), "--local-addr=127.0.0.1"
    wait_for_exit(start_python(*launcher, *script, directory))
    return directory, single_device_results


@pytest.mark.parametrize("case", [*map(str, CASES), "traffic", "portable kernels"])
def test_three_ranks_match_unsharded_terms_gradients_and_embeddings(sharded_run, case):
    for rank in range(3):
        assert json.loads((sharded_run[0] / f"errors{rank}.json").read_text())[case] == ""


@pytest.mark.parametrize("backbone", FIT_BACKBONES)
def test_sharded_fit_matches_single_device_and_resumes_across_world_sizes(sharded_run, backbone):
    directory, single_device_results = sharded_run
    results = [torch.load(directory / f"fits{rank}.pt") for rank in range(3)]
    results = [fits[name] for fits in results for name in (backbone, f"{backbone} resumed")]
    results.append(
        fit_and_test(backbone, directory / "unsharded", 1, directory / f"{backbone}-3-epoch=0.ckpt")
    )
    for actual in results:
        assert_close(actual, single_device_results[backbone], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"backbone": "impgcn"}, "propagation of its own"),
        ({"baseline": "neumf"}, "no backbone"),
        ({"backbone": "lightgcn", "backbone.dim": 2}, "fewer columns"),
    ],
)
def test_get_unshardable_reason_names_cause(flags, reason):
    assert reason in get_unshardable_reason(
        RunConfig.parse(flags).build_model(make_random_graph(0)), 3
    )
