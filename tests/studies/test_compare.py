import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
import yaml

import arborec
from arborec.errors import ArborecError, Interrupted
from arborec.studies.compare import CompareSettings
from arborec.studies.method_grid import expand_methods, read_study_options
from arborec.studies.plots import build_varied_option_charts
from arborec.studies.table import Table
from arborec.studies.tune import TuneSettings
from tests.run_helpers import REPOSITORY_ROOT, SMALL_RUN_OPTIONS, format_flags
from tests.runs.test_resuming import ActionAtStep
from tests.wandb_files import read_history

SPECIAL_CHARACTER_LABEL = "=<script>a_b & 50% $x$|"


@pytest.fixture
def run_compare(run_cli, clicks_csv):
    return lambda *flags: run_cli(
        "compare", *format_flags(SMALL_RUN_OPTIONS | {"data": clicks_csv, "out": "t"}), *flags
    )


def read_table():
    with Path("t/table.csv").open() as file:
        return {row["method"]: row for row in csv.DictReader(file)}


def test_compare_table_has_means_deviations_and_corrected_p_values(run_compare):
    status, out, _ = run_compare(
        "--backbones", "mf", "lightgcn", "--seeds", 0, 1, "--against", "lightgcn"
    )
    rows = read_table()
    assert status == 0 and "±" in out
    assert {name: row["seeds"] for name, row in rows.items()} == {
        "mf": "2",
        "lightgcn": "2",
        "popularity": "1",
        "itemknn": "1",
        "chebycf": "1",
    }
    scores = [
        json.loads(f.read_text())["test"]["ndcg@20"] for f in Path("t").glob("mf-*/metrics.json")
    ]
    assert float(rows["mf"]["ndcg@20"]) == pytest.approx(np.mean(scores))
    assert float(rows["mf"]["ndcg@20 sd"]) == pytest.approx(np.std(scores, ddof=1))

    def read_user_scores(name):
        files = Path("t").glob(f"{name}-*/test_by_user.safetensors")
        return np.mean(
            [safetensors.numpy.load_file(f)["ndcg@20"] for f in files], axis=0, dtype=float
        )

    uncorrected_p_values = {
        n: scipy.stats.ttest_rel(read_user_scores(n), read_user_scores("lightgcn")).pvalue
        for n in rows
        if n != "lightgcn"
    }
    smallest = min(uncorrected_p_values, key=uncorrected_p_values.get)
    assert float(rows[smallest]["ndcg@20 p"]) == pytest.approx(
        4 * uncorrected_p_values[smallest], rel=1e-6, abs=0
    )
    assert rows["lightgcn"]["ndcg@20 p"] == ""


def test_compare_restart_skips_finished_runs_and_resumes_interrupted_runs(
    run_compare, train_small_model
):
    flags = "--backbones", "mf", "--baselines", "none", "--seeds"
    run_compare(*flags, 0)
    modification_time = Path("t/mf-seed0/metrics.json").stat().st_mtime_ns
    with pytest.raises(Interrupted):
        train_small_model(backbone="mf", seed=1, out="t/mf-seed1", callbacks=[ActionAtStep(5)])
    stderr = run_compare(*flags, 0, 1, 2)[2]
    assert "2 of 3 runs to do" in stderr and "Run 2 of 2: mf-seed2" in stderr
    assert Path("t/mf-seed0/metrics.json").stat().st_mtime_ns == modification_time
    assert read_table()["mf"]["seeds"] == "3"
    assert "--lr cannot change" in run_compare(*flags, 0, "--lr", 0.5)[2]


def test_interrupted_compare_logs_how_to_continue(run_compare, monkeypatch):
    def raise_interrupted(*_, **__):
        raise Interrupted(2)

    monkeypatch.setattr("arborec.studies.jobs.train", raise_interrupted)
    status, _, stderr = run_compare("--backbones", "mf")
    assert status == 130 and "run the same command again" in stderr


def test_compare_rejects_runs_on_different_splits(run_compare, train_small_model):
    run_compare("--backbones", "mf")
    assert "data has changed" in run_compare("--backbones", "mf", "--data.seed", 1)[2]
    other = train_small_model(backbone="mf", **{"data.seed": 1})
    (other.folder / "metrics.json").replace("t/itemknn-seed0/metrics.json")
    with pytest.raises(ArborecError, match="different splits"):
        Table.from_directory(Path("t"))


@pytest.mark.parametrize("devices", [1, 2])
def test_compare_continues_after_failed_run(run_compare, devices, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    status, _, err = run_compare(
        "--backbones", "mf", "--ssl", "simgcl", "none", "--baselines", "none", "--devices", devices
    )
    assert (status, list(read_table())) == (2, ["mf"])
    assert "has none" in err and "left out of the table: mf-simgcl-seed0" in err


def test_compare_baselines_outperform_popularity(clicks_csv, tmp_path):
    names = ["popularity", "itemknn", "ease", "neumf", "ultragcn"]
    flags = {"batch_size": 128, "epochs": 40, "lr": 0.01, "refit": True, "baseline.rho": 5}
    result = arborec.compare(clicks_csv, baselines=names, out=str(tmp_path), **flags)
    popularity_recall, *other_recalls = (row.compute_mean("recall@10") for row in result.rows)
    assert len(other_recalls) == 4 and min(other_recalls) > 2 * popularity_recall


def test_labels_are_escaped_in_every_output_format(run_compare, run_cli):
    variants = {SPECIAL_CHARACTER_LABEL: {"backbone": "hrcf", "backbone.layers": 2}}
    Path("e.yaml").write_text(yaml.safe_dump({"variants": variants, "baselines": ["ease"]}))
    status, _, err = run_compare("--config", "e.yaml", "--logger", "wandb")
    assert status == 0, err
    assert f"'{SPECIAL_CHARACTER_LABEL}" in read_table()
    assert (
        r"=\textless{}script\textgreater{}a\_b \& 50\% \$x\$\textbar{}"
        in Path("t/table.tex").read_text()
    )
    assert r"=\<script\>a\_b \& 50% \$x\$\|" in Path("t/table.md").read_text()
    (file,) = Path("t/logs/wandb").glob("offline-run-*/*.wandb")
    assert any(row.get("comparison.nrows") == 2 for row in read_history(file))

    assert run_cli("report", "t")[0] == 0
    page = Path("t/report.html").read_text()
    assert "<script" not in page and "=&lt;script&gt;a_b &amp; 50%" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', page))
    titles = re.findall(r"<figcaption>(.*?)<", page)
    assert {"Validation by seconds", "Recall by item popularity", "Distance from the origin"} < set(
        titles
    )


def test_report_of_single_run_contains_test_scores(train_small_model, run_cli):
    run = train_small_model()
    run_cli("report", run.folder, "--out", "page.html")
    assert f"{run.metrics['test']['recall@20']:.4f}" in Path("page.html").read_text()
    assert "no finished run" in run_cli("report", ".")[2]


def test_report_charts_varied_option_with_one_series_per_method(run_compare, run_cli):
    run_compare("--backbones", "ntcf", "ngcf", "--vary.backbone.layers", 3, 1, "--seeds", 0, 1)
    recall, energy = build_varied_option_charts(Table.from_directory(Path("t")).rows)
    means = [float(read_table()[f"ntcf layers={n}"]["recall@20"]) for n in (1, 3)]
    assert list(recall.series) == ["ntcf", "ngcf"] and recall.series["ntcf"] == ([1, 3], means)
    files = Path("t").glob("ntcf-layers=3-*/diagnostics/dirichlet_energy.csv")
    layer_3_energies = [np.loadtxt(file, delimiter=",", skiprows=1)[3, 1] for file in files]
    assert energy.series["ntcf"][1][1] == pytest.approx(np.mean(layer_3_energies))

    assert run_cli("report", "t", "--charts", "svg")[0] == 0
    assert "Energy by layers" in Path("t/report.html").read_text()
    assert "<!-- ngcf -->" in Path("svg/recall-by-layers.svg").read_text()
    assert "already exists" in run_cli("report", "t", "--charts", "svg")[2]


def test_depth_groups_do_not_depend_on_tau(run_compare):
    run_compare("--backbones", "ntcf", "--vary.backbone.tau", 0, "inf", "--baselines", "popularity")
    sizes = [
        [(group["by"], group["group"], group["size"]) for group in json.loads(file.read_text())]
        for file in Path("t").glob("*/test_by_group.json")
    ]
    assert len(sizes) == 3 and sizes[0] == sizes[1] == sizes[2]


def test_expand_methods_passes_options_only_to_methods_that_have_them():
    options = {
        "backbones": "mf ntcf",
        "baselines": "ease",
        "lr": 0.1,
        "vary.backbone.tau": "0.2 0.4",
    }
    methods = expand_methods(options)
    assert list(methods) == ["mf", "ntcf tau=0.2", "ntcf tau=0.4", "ease"]
    assert ["lr" in flags for flags in methods.values()] == [True, True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ssl.weight": 1}, "none of these methods"),
        ({"vary.data.seed": "1 2"}, "one split"),
        ({"variants.a": {"data": "yelp"}}, "one split"),
        ({"variants.a": 3}, "must hold"),
        ({"variants.a b": {}, "variants.a/b": {}}, "differ too little"),
        ({"backbones": "ntfc"}, "must be one of"),
    ],
)
def test_expand_methods_rejects_invalid_grid(options, message):
    with pytest.raises(ArborecError, match=message):
        expand_methods(options)


@pytest.mark.parametrize(
    "file",
    [
        f
        for f in (REPOSITORY_ROOT / "experiments").rglob("*.yaml")
        if not f.match("*sweep*") and not f.match("best_*")
    ],
    ids=lambda f: f.stem,
)
def test_shipped_experiments_expand_to_valid_methods(file):
    options = read_study_options({"config": file})
    command_fields = CompareSettings.model_fields | TuneSettings.model_fields
    methods = expand_methods({k: v for k, v in options.items() if k not in command_fields})
    assert options.get("against", "bare") in ("bare", *methods)


def test_compare_and_tune_restart_on_split_that_kept_cancelled_rows(run_cli):
    rows = [f"u{user},i{(user + item) % 9},1\n" for user in range(12) for item in range(6)]
    path = Path("orders.csv")
    path.write_text("user,item,quantity\n" + "".join(rows))
    flags = "--data", path, "--backbones", "mf", "--epochs", 1
    compare_command = "compare", *flags, "--baselines", "popularity", "--out", "c", "--seeds", 0
    tune_command = "tune", *flags, "--out", "t", "--trials"
    assert run_cli(*compare_command)[0] == run_cli(*tune_command, 1)[0] == 0

    # Without cancellation, as in version 0.2, this return leaves the split unchanged.
    path.write_text(path.read_text() + "u0,i0,-1\n")
    assert run_cli(*compare_command, 1)[0] == run_cli(*tune_command, 2)[0] == 0
    assert len({file.read_text() for file in Path("c").glob("*/split.fingerprint")}) == 1
    assert Path("c/mf-seed1/metrics.json").exists()
