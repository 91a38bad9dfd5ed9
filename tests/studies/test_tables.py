"""Comparison tables: several data sets, `against="bare"`, reports and LaTeX output."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import scipy.stats

import arborec
from arborec.errors import ArborecError
from arborec.studies.latex import format_latex
from arborec.studies.table import Row, Table
from tests.run_helpers import SMALL_RUN_OPTIONS

METHODS = {"backbones": ["lightgcn", "hgcf"], "ssl": ["none", "nlgcl"], "baselines": ["popularity"]}


@pytest.fixture(scope="module")
def comparison(clicks_csv, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    (truncated_file := directory / "a_b&c.csv").write_text(
        "".join(clicks_csv.read_text().splitlines(True)[:900])
    )
    flags = (
        SMALL_RUN_OPTIONS
        | METHODS
        | {"epochs": 2, "k": [20], "against": "bare", "out": f"{directory}/t"}
    )
    return arborec.compare([clicks_csv, truncated_file], **flags), directory / "t", flags


def test_compare_gives_each_data_set_separate_runs_and_columns(comparison, clicks_csv):
    table, directory, flags = comparison
    assert table.columns == [f"{d} {m}@20" for d in ("clicks", "a_b&c") for m in ("recall", "ndcg")]
    subtable = Table.from_directory(directory / "a_b-c")
    assert [r.compute_mean("a_b&c ndcg@20") for r in table.rows] == [
        r.compute_mean("ndcg@20") for r in subtable.rows
    ]
    assert table.rows[0].compute_mean("clicks ndcg@20") != subtable.rows[0].compute_mean("ndcg@20")
    assert {row.seed_count for row in table.rows} == {1}
    with pytest.raises(ArborecError, match="not a comparison of this type"):
        arborec.compare(clicks_csv, **flags)
    with pytest.raises(ArborecError, match="same name"):
        arborec.compare([clicks_csv, clicks_csv], **flags)


def test_against_bare_tests_each_objective_against_its_backbone(comparison):
    rows = {row.label: row for row in comparison[0].by_data["clicks"].rows}
    assert [label for label, row in rows.items() if row.p_values] == [
        "lightgcn-nlgcl",
        "hgcf-nlgcl",
    ]
    raw_p_values = {
        name: scipy.stats.ttest_rel(
            *(rows[label].load_user_scores()["ndcg@20"] for label in (f"{name}-nlgcl", name))
        ).pvalue
        for name in ("lightgcn", "hgcf")
    }
    raw_p_values = {name: p for name, p in raw_p_values.items() if p == p}  # equal scores give NaN
    most_significant = min(raw_p_values, key=raw_p_values.get)
    assert rows[f"{most_significant}-nlgcl"].p_values["ndcg@20"] == pytest.approx(
        min(2 * raw_p_values[most_significant], 1)
    )


def test_report_includes_every_data_set_and_loss_term(comparison):
    page = arborec.report(comparison[1]).read_text()
    assert "<th>a_b&amp;c ndcg@20</th>" in page and "<h2>clicks: Loss terms</h2>" in page
    assert re.findall(r"<figcaption>(.*?)<", page).count("Loss term nlgcl_users") == 2


def test_report_expands_tilde_and_accepts_url_characters_in_paths(
    comparison, tmp_path, monkeypatch
):
    home, working_directory = tmp_path / "home", tmp_path / "working"
    shutil.copytree(comparison[1] / "clicks/popularity-seed0", home / "why?/a%20b::[1]")
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("HOME", str(home))

    actual = arborec.report("~/why?/a%20b::[1]", out="~/why?/#1.html", charts="~/c%20::d")

    assert actual == home / "why?/#1.html"
    assert "<h1>a%20b::[1]</h1>" in actual.read_text("utf-8")
    assert (home / "c%20::d/recall-by-user-activity.svg").is_file()
    assert not any(working_directory.iterdir())


def test_latex_table_marks_rank_significance_and_relative_gain():
    def make_row(label, score, sign=0):
        run = {"test": {"ndcg@20": score, "gini@20": score}}
        return Row(label, [], [run], significance_signs={"ndcg@20": sign})

    rows = [make_row("ours", 0.22), make_row("best", 0.25, 1), make_row("worst", 0.1, -1)]
    lines = format_latex(Table(rows, ["ndcg@20", "gini@20"], "ours", [])).splitlines()
    assert r"ours & \underline{0.2200} & 0.2200 \\" in lines
    assert r"best & \textbf{0.2500}$^{*}$ & 0.2500 \\" in lines
    assert r"worst & 0.1000$^{\dagger}$ & 0.1000 \\" in lines
    assert r"gain of ours & $-12.0\%$ & -- \\" in lines


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_table_compiles_and_fits_two_column_layout(comparison, tmp_path):
    shutil.copy(comparison[1] / "table.tex", tmp_path)
    Path(tmp_path, "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\begin{table}\input{table}\end{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Overfull" not in result.stdout
