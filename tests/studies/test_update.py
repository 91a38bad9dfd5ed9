"""`arborec update`, for each type of run."""

import shutil
import signal
from copy import deepcopy
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import arborec
from arborec.datamodules.options import SPLIT_NAMES
from arborec.errors import ArborecError
from arborec.serving.buy_again import DEFAULT_RULE, select_rule
from arborec.serving.store import SavedModel
from arborec.studies.auto.parts import Part
from arborec.studies.auto.training import continue_from, export_state
from arborec.studies.update import refitting
from arborec.studies.update.state import State
from arborec.testing import generate_planted_graph
from tests.run_helpers import SMALL_RUN_OPTIONS
from tests.runs.test_resuming import ActionAtStep
from tests.serving.orders import generate_orders

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "released/format_1"


@pytest.fixture(scope="module")
def rows():
    """The planted graph in order of time. Users from 110 on and item 89 come last."""
    user, item = generate_planted_graph().nonzero()
    time = np.random.RandomState(0).randint(1000, size=len(user))
    time += 1_700_000_000 + 1000 * ((user >= 110) | (item == 89))
    names = [f"Item {i}" for i in item]
    return pa.table({"user": user, "item": item, "time": time, "title": names}).sort_by("time")


@pytest.fixture(scope="module")
def old_run(rows, tmp_path_factory):
    return arborec.train(rows[:-200], baseline="itemknn", out=tmp_path_factory.mktemp("run"))


def read_pair_counts(run):
    split = SavedModel.read(run.folder).to_split()
    counts, times = split.count_interactions(*SPLIT_NAMES)
    entries = zip(*counts.nonzero(), counts.data, times, strict=True)
    return {(str(split.user_ids[u]), str(split.item_ids[i])): (n, t) for u, i, n, t in entries}


def get_expected_pair_counts(rows):
    return {(str(r["user"]), str(r["item"])): (1, r["time"]) for r in rows.to_pylist()}


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "fit",
    [
        lambda data, out: arborec.train(data, out=out, **SMALL_RUN_OPTIONS),
        lambda data, out: arborec.train(
            data, out=out, backbone="hgcf", final=True, **SMALL_RUN_OPTIONS
        ),
        lambda data, out: arborec.train(data, out=out, baseline="recent", refit=True),
        lambda data, out: arborec.train(data, out=out, baseline={"name": "wrmf", "dim": 6}),
        lambda data, out: arborec.auto(data, out=out, backbone="lightgcn", epochs=4),
    ],
    ids=["trained", "hyperbolic", "closed form", "wrmf", "auto"],
)
def test_successive_updates_accumulate_rows_and_leave_old_run_unchanged(fit, rows, tmp_path):
    first = fit(rows[:-200], tmp_path / "a")
    before = read_all_files(first.folder)
    second = arborec.update(first, rows[-200:-100], out=tmp_path / "b")
    third = arborec.update(second.folder, rows[-100:], out=tmp_path / "c")
    assert read_all_files(first.folder) == before
    assert read_pair_counts(third) == get_expected_pair_counts(rows)
    assert State.read(third.folder).weights == State.read(first.folder).weights
    recommendations = third.recommender.recommend("119", 90).to_pylist()
    unseen = {str(i) for i in np.flatnonzero(generate_planted_graph()[[119]].toarray()[0] == 0)}
    assert {row["item"] for row in recommendations} == unseen
    assert all(row["name"] == f"Item {row['item']}" for row in recommendations)


def test_updated_closed_form_equals_fresh_fit_with_selected_options(rows, tmp_path):
    first = arborec.train(rows[:-200], baseline="ease", out=tmp_path / "a")
    updated = arborec.update(first, rows[-200:], out=tmp_path / "b")
    selected_options = first.metrics["chosen"]
    fresh = arborec.train(rows, baseline="ease", final=True, out=tmp_path / "c", **selected_options)
    actual, expected = (run.recommender.recommend(["0", "119"]) for run in (updated, fresh))
    assert actual["item"].to_pylist() == expected["item"].to_pylist()


def test_warm_start_keeps_old_embeddings_and_initializes_new_ones_from_neighbours(rows, tmp_path):
    first = arborec.train(rows[:-200], out=tmp_path / "a", **SMALL_RUN_OPTIONS | {"lr": 1e-12})
    new = pa.table({"user": ["new", "new"], "item": ["0", "1"], "time": [2e9, 2e9]})
    second = arborec.update(first, new, out=tmp_path / "b")

    def get_embedding(run, node_type, node_id):
        state = State.read(run.folder)
        (member,) = state.parts
        row = getattr(state.split, f"{node_type}_ids").to_pylist().index(node_id)
        return member.parameters["objective.backbone.table"][
            row + member.users * (node_type == "item")
        ]

    for node_type in ("user", "item"):
        assert get_embedding(second, node_type, "5") == pytest.approx(
            get_embedding(first, node_type, "5"), abs=1e-6
        )
    mean = (get_embedding(first, "item", "0") + get_embedding(first, "item", "1")) / 2
    assert get_embedding(second, "user", "new") == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("name", ["ntcf", "hrcf"])
def test_update_of_format_1_run_recommends_to_new_user(name, tmp_path):
    run = shutil.copytree(FORMAT_1_DIRECTORY / name, tmp_path / "a")
    items = SavedModel.read(run).items["id"][:3]
    updated = arborec.update(
        run, pa.table({"user": ["new"] * 3, "item": items}), out=tmp_path / "b"
    )
    recommendations = updated.recommender.recommend("new", 5)["item"].to_pylist()
    assert len(recommendations) == 5
    assert not set(recommendations) & set(items.to_pylist())


def test_update_command_reads_new_files_with_run_options(run_cli, rows):
    table = rows.rename_columns(["who", "what", "time", "title"])
    table = table.append_column("event", [np.where(np.arange(len(rows)) % 10, "buy", "view")])
    for name, subset in {"a": table[:-200], "b": table[-200:-100], "c": table[-100:]}.items():
        pyarrow.csv.write_csv(subset, f"{name}.csv")
    data_flags = "--data.user", "who", "--data.item", "what", "--data.where", "event=buy"
    run_cli("train", "--data", "a.csv", *data_flags, "--baseline", "popularity", "--out", "old")
    Path("a.csv").unlink()
    status, out, stderr = run_cli("update", "old", "b.csv", "c.csv", "--out", "new")
    assert (status, "Adding 180 rows" in stderr, "Saved in new" in out) == (0, True, True)


def test_update_counts_rows_of_overlapping_export_once(old_run, rows, tmp_path):
    repeat_time = 1_700_002_500
    repeat = rows[:1].set_column(2, "time", [[repeat_time]])
    updated = arborec.update(old_run, pa.concat_tables([rows[-400:], repeat]), out=tmp_path / "b")
    assert updated.metrics["added"]["held"] == 200
    assert read_pair_counts(updated) == get_expected_pair_counts(rows) | {
        next(iter(get_expected_pair_counts(repeat))): (2, repeat_time)
    }


@pytest.mark.parametrize(
    ("corrupt_rows", "message"),
    [
        (lambda new: new.rename_columns(["a", "b", "time", "c"]), "found no user column"),
        (lambda new: new.drop_columns("time"), "found no time column"),
        (lambda new: new.set_column(1, "item", [np.arange(200) + 1000]), "no item of the new rows"),
        (lambda new: new.set_column(0, "user", [np.arange(200) + 1000]), "no user of the new rows"),
        (lambda new: new.set_column(2, "time", [np.full(200, 45292.5)]), "cannot be compared"),
        (lambda new: "absent.csv", "is not a file"),
        (lambda new: {"name": new, "keep_repeats": True}, "cannot change in an update"),
    ],
)
def test_update_rejects_invalid_rows_and_writes_nothing(
    corrupt_rows, message, old_run, rows, tmp_path
):
    with pytest.raises(ArborecError, match=message):
        arborec.update(old_run, corrupt_rows(rows[-200:]), out=tmp_path / "b")
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("time", ["time", "ignore"])
def test_update_rejects_rows_that_were_added_before(time, old_run, rows, tmp_path):
    updated = arborec.update(old_run, {"name": rows[-200:], "time": time}, out=tmp_path / "b")
    for added in (rows[-200:], rows[:-200]):
        with pytest.raises(ArborecError, match="added before"):
            arborec.update(updated, added, out=tmp_path / "c")


@pytest.mark.parametrize("patch_target", [(refitting.Devices, "__init__"), (SavedModel, "write")])
def test_update_overwrites_interrupted_output_but_not_finished_output(
    patch_target, old_run, rows, tmp_path
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    out = tmp_path / "b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*patch_target, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            arborec.update(old_run, rows[-200:], out=out)
    with pytest.raises(ArborecError, match="not a finished run"):
        arborec.update(out, rows[-200:], out=tmp_path / "c")
    assert read_pair_counts(
        arborec.update(old_run, rows[-200:], out=out)
    ) == get_expected_pair_counts(rows)
    for used_directory in (out, old_run.folder):
        with pytest.raises(ArborecError, match="already exists"):
            arborec.update(old_run, rows[-200:], out=used_directory)


def test_update_of_rated_run_rejects_rows_without_ratings(rows, tmp_path):
    rated_rows = rows[:-200].to_pandas().assign(rating=5)
    rated = arborec.train(rated_rows, baseline="popularity", out=tmp_path / "a")
    with pytest.raises(ArborecError, match="new rows have none"):
        arborec.update(rated, rows[-200:], out=tmp_path / "b")
    run = arborec.update(rated, {"name": rows[-200:], "rating": "ignore"}, out=tmp_path / "b")
    assert run.metrics["added"]["rows"] > 0


def test_update_command_reports_progress_and_exits_nonzero_on_signal(run_cli, rows):
    arborec.train(rows[:-200], backbone="mf", out="old", **SMALL_RUN_OPTIONS)
    pyarrow.csv.write_csv(rows[-200:], "new.csv")
    update = "update", "old", "new.csv", "--epochs", 2, "--out", "new"
    ctrl_c = ActionAtStep(2, lambda _: signal.default_int_handler(signal.SIGINT, None))
    for signal_number, stop in ((signal.SIGTERM, ActionAtStep(2)), (signal.SIGINT, ctrl_c)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(refitting, "StopOnDivergence", lambda stop=stop: stop)
            status, _, stderr = run_cli(*update)
        assert status == 128 + signal_number and "run the same command again" in stderr
    assert "mf  epoch 2/2" in run_cli(*update)[2]
    assert "is an update" in run_cli("report", "new")[2]


@pytest.mark.parametrize(
    "content",
    ["", "user,item,time,event,rating\n", "1,2,1800000000,view,5", "1,2,1800000000,buy,1"],
)
def test_update_without_positive_rows_writes_usable_run(content, run_cli, rows):
    log = rows[:-200].to_pandas().assign(event="buy", rating=5).query("user != 1 or item != 2")
    data = {"name": log, "where": "event=buy", "min_rating": 4}
    arborec.train(data, baseline="popularity", out="old")
    header = "user,item,time,event,rating\n" * content.startswith("1")
    Path("new.csv").write_text(header + content)
    status, _, stderr = run_cli("update", "old", "new.csv", "--out", "new")
    assert (status, "No new row passes" in stderr) == (0, True)
    next_day = rows[-200:].to_pandas().assign(event="buy", rating=5)
    assert arborec.update("new", next_day, out="next").metrics["added"]["rows"] == 200


def test_update_keeps_buy_again_rule(tmp_path):
    log = generate_orders().sort_values("time")
    runs = [
        arborec.train(
            {"name": log[:-50], "split": "global_time"}, baseline="popularity", out=tmp_path / "a"
        )
    ]
    for name, new_rows in {"b": log[-50:-20], "c": log[-20:]}.items():
        runs.append(arborec.update(runs[-1], new_rows, out=tmp_path / name))
    first, *others = (select_rule(run.recommender.model.to_split()) for run in runs)
    assert others == [first, first] != [DEFAULT_RULE, DEFAULT_RULE]


def test_update_of_format_1_run_keeps_buy_again_error(tmp_path):
    run = shutil.copytree(FORMAT_1_DIRECTORY / "ntcf", tmp_path / "a")
    updated = arborec.update(run, pa.table({"user": ["new"], "item": ["1"]}), out=tmp_path / "b")
    with pytest.raises(ArborecError, match="format 1"):
        updated.recommender.buy_again()


@pytest.mark.parametrize(
    ("ssl", "graph_buffers", "copied_buffers"),
    [
        ("ncl", (), {"centroids", "cluster_of"}),
        ("recdcl", (), {"history"}),
        ("recdcl", ("history",), set()),
    ],
)
def test_warm_start_copies_buffers_except_graph_buffers(ssl, graph_buffers, copied_buffers, rows):
    old_model, model = (arborec.build(data, ssl=ssl)[0].model for data in (rows[:-200], rows))
    for buffer in old_model.objective.buffers(recurse=False):
        buffer.fill_(1)
    model.objective.graph_buffers = graph_buffers
    old_graph, graph = old_model.backbone.graph, model.backbone.graph
    expected = export_state(deepcopy(model.objective.state_dict()))
    continue_from(Part(ssl, {}, None, export_state(old_model.state_dict()), old_graph.users), model)
    old_nodes = np.r_[: old_graph.users, graph.users : graph.users + old_graph.items]
    for name in copied_buffers:
        expected[name][slice(None) if name == "centroids" else old_nodes] = 1
    for name, actual in model.objective.named_buffers(recurse=False):
        np.testing.assert_array_equal(actual, expected[name])


def test_update_trains_when_returns_leave_nodes_without_rows(rows, tmp_path):
    log = rows.to_pandas().assign(quantity=1)
    old_run = arborec.train(log, out=tmp_path / "a", **SMALL_RUN_OPTIONS)
    returns = log.query("user in (3, 119) or item in (5, 89)").assign(quantity=-1, time=2e9)
    updated = arborec.update(old_run, returns, out=tmp_path / "b")
    assert updated.metrics["counts"]["train"] == len(log) - len(returns)
    assert np.isfinite(updated.recommender.recommend(["0", "3"])["score"]).all()


def test_update_passes_trainer_flags_to_devices(run_cli, old_run, rows):
    pyarrow.csv.write_csv(rows[-200:], "new.csv")
    update = "update", old_run.folder, "--trainer.accelerator"
    assert "abacus" in run_cli(*update, "abacus", "new.csv", "--out", "new")[2]
    assert "one device" in run_cli(*update, "cpu", "new.csv", "--devices", 2, "--out", "new")[2]
    assert run_cli(*update, "cpu", "new.csv", "--devices", 1, "--out", "new")[0] == 0


def test_update_expands_home_directory_in_paths(old_run, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(old_run.folder, tmp_path / "a::1")
    pyarrow.csv.write_csv(rows[-200:], str(tmp_path / "new.csv"))
    assert arborec.update("~/a::1", "~/new.csv", out="~/why?%20").folder == tmp_path / "why?%20"
    assert not Path("~").exists()


def test_sigterm_while_reading_prints_how_to_continue(run_cli, old_run, monkeypatch):
    monkeypatch.setattr(State, "read", lambda _: signal.raise_signal(signal.SIGTERM))
    status, _, stderr = run_cli("update", old_run.folder, "new.csv", "--out", "new")
    assert (status, stderr.count("run the same command again")) == (128 + signal.SIGTERM, 1)


@pytest.mark.parametrize("content", ["", "{}", "[]"])
def test_damaged_update_json_raises_error_that_names_it(content, old_run, rows, tmp_path):
    run = shutil.copytree(old_run.folder, tmp_path / "a")
    (run / "update.json").write_text(content)
    with pytest.raises(ArborecError, match=r"update\.json is missing or damaged"):
        arborec.update(run, rows[-200:], out=tmp_path / "b")


def test_update_uses_filtered_rows_and_rejected_name_column_of_trained_run(rows, tmp_path):
    log = rows.to_pandas().drop(columns="title").assign(rating=5)
    log.loc[0, ["user", "item", "rating"]] = 999, 0, 1
    log["name"] = "Customer " + log.user.astype(str)
    options = {"baseline": "popularity", "data.min_rating": 4, "data.name": "name"}
    old = arborec.train(log, out=tmp_path / "a", **options)
    updated = arborec.update(old, log[:1].assign(item=1, rating=5), out=tmp_path / "b")
    recommendations = updated.recommender.recommend("999", 90)
    assert "name" not in recommendations.column_names
    assert set(recommendations["item"].to_pylist()) == set(map(str, range(2, 90)))
