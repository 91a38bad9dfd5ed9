"""Config files: repeating a run, replacing its components, and rejecting damaged files."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import arborec
from arborec.backbones import LightGCN
from arborec.config.flags import read_flags, read_typed_flags
from arborec.config.provenance import is_derivable
from arborec.config.recipes import check_declared_keys, check_recipe_keys
from arborec.config.registry import BUILT_IN_CLASSES
from arborec.config.run import RunConfig
from arborec.errors import ArborecError
from arborec.graph import Graph
from arborec.ssl import SimGCL
from arborec.studies.method_grid import expand_methods
from arborec.testing import generate_planted_graph
from arborec.training.build import load_run_split, resolve_config
from arborec.training.request import collect_flags
from arborec.training.run_directory import RunDirectory
from tests.run_helpers import REPOSITORY_ROOT

GRAPH = Graph(generate_planted_graph())
TYPED_OPTIONS = {"ssl": "simgcl", "backbone.dim": 8, "backbone.layers": 2, "epochs": 1}


@pytest.fixture(scope="module")
def reference_run(clicks_csv, tmp_path_factory):
    return arborec.train(
        clicks_csv, backbone="lightgcn", out=tmp_path_factory.mktemp("run"), **TYPED_OPTIONS
    )


def resolve_options(data=None, config=None, **options):
    """Return the options that `train` would use."""
    flags, source = collect_flags(data, options, config)
    requested = RunConfig.parse(flags)
    graph = Graph(load_run_split(source, requested).merge_splits("train"))
    return resolve_config(requested, graph, torch.device("cpu")).to_flags()


def edit_config(reference_run, path, old, new):
    text = (reference_run.folder / "config.yaml").read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
    return path


def test_config_records_typed_and_derived_options(reference_run):
    provenance = yaml.safe_load((reference_run.folder / "config.yaml").read_text())["provenance"]
    assert provenance["typed"] == ["backbone.dim", "backbone.layers", "epochs"]
    assert provenance["derived"]["lr"] == reference_run.config["lr"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"backbone": "ntcf"},
        {"backbone": "hrcf"},
        {"ssl": "nlgcl"},
        {"loss": "margin"},
        {"recipe": "paper"},
        {"data.split": "random_80_20"},
    ],
    ids=str,
)
def test_replaced_component_keeps_typed_options_and_derives_others(
    reference_run, clicks_csv, overrides
):
    expected = resolve_options(clicks_csv, **{"backbone": "lightgcn"} | TYPED_OPTIONS | overrides)
    assert resolve_options(config=reference_run.folder / "config.yaml", **overrides) == expected


def test_replaced_component_logs_derived_and_dropped_options(reference_run, caplog):
    options = resolve_options(
        config=reference_run.folder / "config.yaml", backbone="mf", ssl="none"
    )
    assert (
        f"--weight_decay {reference_run.config['weight_decay']} -> {options['weight_decay']}"
        in caplog.text
    )
    assert "lack them: --backbone.layers 2." in caplog.text
    assert (
        resolve_options(config=reference_run.folder / "config.yaml", baseline="ease")["baseline"]
        == "ease"
    )


def test_edited_config_equals_same_change_by_flag(reference_run, tmp_path):
    config, path = reference_run.folder / "config.yaml", tmp_path / "edited.yaml"
    edit_config(reference_run, path, "backbone: lightgcn", "backbone: ntcf")
    assert resolve_options(config=path) == resolve_options(config=config, backbone="ntcf")
    edit_config(reference_run, path, f"\nlr: {reference_run.config['lr']}", "\nlr: 0.123")
    assert resolve_options(config=path) == reference_run.config | {"lr": 0.123}
    assert resolve_options(config=path, backbone="ntcf")["lr"] == 0.123
    edit_config(reference_run, path, "\nepochs: 1", "")
    assert resolve_options(config=path)["epochs"] == 300


def test_config_repeats_run_after_recipe_changes(reference_run, monkeypatch, caplog):
    monkeypatch.setattr("arborec.config.recipes.derive_default_recipe", lambda *_: {"lr": 0.5})
    assert resolve_options(config=reference_run.folder / "config.yaml") == reference_run.config
    assert not caplog.text


def test_resume_preserves_provenance(reference_run, tmp_path):
    arborec.train(resume=shutil.copytree(reference_run.folder, tmp_path / "copy"))
    assert read_flags(tmp_path / "copy/config.yaml") == read_flags(
        reference_run.folder / "config.yaml"
    )


def test_compare_resolves_run_config_as_train_does(reference_run, tmp_path):
    config = reference_run.folder / "config.yaml"
    arborec.compare(config=config, backbones=["lightgcn", "ntcf"], baselines=[], out=tmp_path)
    for name in ("lightgcn", "ntcf"):
        actual = RunDirectory(tmp_path / f"{name}-simgcl-seed0").read_config()
        assert actual == resolve_options(config=config, backbone=name) | {"wandb.join": False}


def test_handwritten_config_gets_recipe_whatever_its_keys(clicks_csv, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("recipe: default\ncheckpoint_seconds: 30\ndata.keep_repeats: false")
    assert resolve_options(clicks_csv, path) == resolve_options(clicks_csv)


@pytest.mark.parametrize(
    "directory", sorted(REPOSITORY_ROOT.glob("tests/released/format_*")), ids=str
)
@pytest.mark.parametrize(("name", "layer_count"), [("ntcf", 1), ("hrcf", 2)])
def test_released_config_derives_options_for_new_backbone(directory, name, layer_count):
    data, config = directory / "clicks.csv", directory / name / "config.yaml"
    typed = {"backbone.dim": 3, "backbone.layers": layer_count, "epochs": 6}
    flags = read_typed_flags(config, "train")
    assert {key: value for key, value in flags.items() if is_derivable(key)} == typed
    expected = resolve_options(
        data, backbone="lightgcn", **{k: flags[k] for k in ("ssl", "final")} | typed
    )
    assert resolve_options(data, config, backbone="lightgcn") == expected


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.9])
def test_truncated_run_config_raises_error_with_path(reference_run, run_cli, fraction):
    path = Path(shutil.copytree(reference_run.folder, "copy"), "config.yaml")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[: int(fraction * len(lines))]))
    for arguments in (
        ["train", "--resume", "copy"],
        ["train", "--config", path],
        ["report", "copy"],
    ):
        status, _, stderr = run_cli(*arguments)
        assert status == 2 and str(path) in stderr and "damaged" in stderr


EXPONENTIAL_ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k: " + "[" * 2000 + "]" * 2000, "20 levels"),
        (EXPONENTIAL_ALIASES, "50,000 values"),
        ("k: &a [*a]", "50,000 values"),
        (f"a: &a {'x' * 10_000}\nk: [{'*a, ' * 500}]", "4,000,000 bytes"),
        ("#" * 4_000_001, "4,000,000 bytes"),
        ("data.test_from: 2024-13-01", "not valid YAML"),
    ],
    ids=["depth", "aliases", "cycle", "aliased_text", "size", "date"],
)
def test_read_flags_rejects_oversized_or_invalid_yaml(tmp_path, text, message):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(ArborecError, match=message):
        read_flags(path)


def test_read_flags_expands_small_aliases(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("ssl: &a {dim: 8}\nbackbone: {<<: *a, layers: 1}")
    assert read_flags(path) == {"ssl.dim": 8, "backbone.dim": 8, "backbone.layers": 1}


@pytest.mark.parametrize("key", ["wieght", "backbone.layres", "learning_rate"])
@pytest.mark.parametrize("attribute", ["recipe", "tuned_options", "published"])
def test_recipe_rejects_unknown_key_that_class_adds(attribute, key):
    def recipe(self, run):
        return SimGCL.recipe(self, run) | {key: 1}

    value = recipe if attribute == "recipe" else {"default": {key: 1}}
    objective = type("Custom", (SimGCL,), {attribute: value})
    with pytest.raises(ArborecError, match=f"Custom.{attribute} sets '{key}'"):
        RunConfig.parse(collect_flags(None, {"ssl": objective})[0]).apply_recipe(GRAPH)


def test_recipe_skips_inherited_keys_and_options_of_other_backbones():
    class Custom(LightGCN):
        def __init__(self, graph, *, dim=4):
            super().__init__(graph, dim=dim)

        def recipe(self, run):
            return super().recipe(run) | {"lr": 0.5, "ssl.eps": 0.3}

    flags = (
        RunConfig.parse(collect_flags(None, {"backbone": Custom})[0]).apply_recipe(GRAPH).to_flags()
    )
    assert flags["lr"] == 0.5 and not flags.keys() & {"backbone.reg", "ssl.eps"}


@pytest.mark.parametrize("component_type", BUILT_IN_CLASSES)
def test_built_in_components_declare_only_existing_options(component_type):
    for name, cls in BUILT_IN_CLASSES[component_type].items():
        flags = RunConfig.parse({component_type: name}).to_flags()
        assert flags[component_type] == name
        check_declared_keys(component_type, cls, flags)
        if component_type == "baseline":
            check_recipe_keys(component_type, cls, GRAPH, flags)


def test_compile_reaches_module_and_skips_baselines_of_study(clicks_csv, caplog):
    module, _ = arborec.build(clicks_csv, backbone="mf", compile=True)
    assert module.compile_step and not caplog.text
    methods = expand_methods({"backbones": "mf", "baselines": "ease", "compile": True})
    assert [flags.get("compile") for flags in methods.values()] == [True, None]
