"""Studies of custom components, and recovery from damaged files and killed processes."""

import os
import sys
import time
from pathlib import Path

import pytest

import arborec
from arborec.backbones import LightGCN
from arborec.errors import ArborecError
from arborec.ssl import SimGCL
from arborec.studies.formats import format_cells
from arborec.studies.method_grid import expand_methods, read_study_options
from tests.run_helpers import SMALL_RUN_OPTIONS, format_flags, start_python

BACKBONE_SOURCE = "from arborec.backbones import LightGCN\n\nclass Net(LightGCN):\n    pass\n"


@pytest.fixture
def study_options(clicks_csv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("v1", "v2"):
        Path(f"{module}.py").write_text(BACKBONE_SOURCE)
        sys.modules.pop(module, None)
    return {"data": clicks_csv, "out": "t"} | SMALL_RUN_OPTIONS | {"epochs": 2}


def test_expand_methods_distinguishes_classes_with_same_name(study_options):
    def create_backbone_class():
        return type("Net", (LightGCN,), {})

    assert list(expand_methods({"backbones": "v1.Net v2.Net mf"})) == ["v1.Net", "v2.Net", "mf"]
    assert (
        len(
            expand_methods(
                read_study_options(
                    {"backbones": [create_backbone_class(), create_backbone_class()]}
                )
            )
        )
        == 2
    )


def test_studies_accept_class_or_dict(study_options):
    class Custom(SimGCL):
        pass

    backbones = [{"name": LightGCN, "layers": 1}, {"name": "lightgcn", "layers": 2}]
    table = arborec.compare(backbones=backbones, ssl=Custom, baselines=[], **study_options)
    assert [row.label[-8:] for row in table.rows] == ["layers=1", "layers=2"]
    assert arborec.report("t") == Path("t/report.html")
    tuned = arborec.tune(backbones=LightGCN, ssl=[Custom], trials=1, **study_options | {"out": "s"})
    assert list(tuned) == ["lightgcn-custom"]


def test_compare_and_tune_reject_edited_component(study_options):
    compare_options = {"backbones": ["v1.Net"], "baselines": [], **study_options}
    tune_options = {"backbones": ["v1.Net"], **study_options, "out": "s"}
    arborec.compare(**compare_options)
    arborec.tune(trials=1, **tune_options)
    Path("v1.py").write_text(BACKBONE_SOURCE.replace("pass", "linear = False"))
    with pytest.raises(ArborecError, match="code of your own components has changed"):
        arborec.compare(seeds=[0, 1], **compare_options)
    with pytest.raises(ArborecError, match="other code"):
        arborec.tune(trials=2, **tune_options)


@pytest.mark.parametrize("file", ["metrics.json", "test_by_group.json", "test_by_user.safetensors"])
def test_compare_rewrites_damaged_result(study_options, run_cli, file):
    flags = {"backbones": ["mf"], "baselines": ["popularity"], **study_options}
    arborec.compare(**flags)
    expected = format_cells(arborec.compare(**flags))[1][:-1]
    os.truncate(f"t/mf-seed0/{file}", 20)
    assert "is damaged" in run_cli("report", "t")[2]
    assert format_cells(arborec.compare(**flags))[1][:-1] == expected


def test_significance_marks_distinguish_better_from_worse(study_options):
    flags = {"backbones": ["lightgcn"], "baselines": ["popularity"], **study_options, "epochs": 6}
    marks = [
        "".join(row[2][6:] for row in format_cells(arborec.compare(against=against, **flags))[1:])
        for against in ("popularity", "lightgcn")
    ]
    assert marks == ["*", "†"]


def test_tune_continues_after_out_of_memory_trial(study_options):
    trained_backbones = []

    class OutOfMemory(LightGCN):
        def layer(self, layer_index, self_embeddings, neighbours):
            if self.training and self not in trained_backbones:
                trained_backbones.append(self)
            if trained_backbones == [self]:
                raise MemoryError
            return neighbours

    assert (
        arborec.tune(backbones=[OutOfMemory], trials=2, **study_options)[
            "outofmemory"
        ].untuned_score
        is None
    )


def test_compare_workers_terminate_when_parent_is_killed(study_options):
    flags = study_options | {
        "backbones": "mf",
        "baselines": "none",
        "epochs": 10**6,
        "patience": None,
    }
    process = start_python("-m", "arborec", "compare", *format_flags(flags), "--devices=2")
    while not Path("t/mf-seed0/checkpoints/last.ckpt").exists() and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    # The worker shares this pipe, so it closes only when the worker has ended.
    assert "Stopped. To continue" in process.communicate(timeout=60)[1]
