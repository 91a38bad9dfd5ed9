"""Format a comparison table as LaTeX, scaled down to the line width if it is wider."""

from itertools import groupby

from arborec.studies.formats import format_caption, replace_unprintable
from arborec.studies.table import Row, Table

_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        **{sign: "\\" + sign for sign in "&%$#_{}"},
    }
)
_SIGNIFICANCE_MARKS = {1: "^{*}", 0: "", -1: r"^{\dagger}"}
_RANK_STYLES = (r"\textbf{%s}", r"\underline{%s}")
# A higher value is not better for these metrics, so they get no rank style and no relative gain.
_UNRANKED_METRICS = ("gini", "popularity")


def format_latex(table: Table) -> str:
    """Return a tabular: best scores bold, second best underlined, then a row of relative gains."""
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}. Put it in a table, or in a table* if it is wide.",
        f"% {format_caption(table)}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        r"\begin{tabular}{l" + "l" * len(table.columns) + "}",
        r"\toprule",
        *_format_header(table),
        r"\midrule",
        *(
            _format_row(_escape_latex(r.label), [_format_cell(table, r, c) for c in table.columns])
            for r in table.rows
        ),
        *_format_gain_row(table),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join([*lines, ""])


def _format_header(table: Table) -> list[str]:
    data_sets, _, metrics = zip(*(column.rpartition(" ") for column in table.columns), strict=True)
    metric_row = _format_row("method", list(map(_escape_latex, metrics)))
    if not table.by_data:
        return [metric_row]
    titles, rules, first_column = [], "", 2
    for data, columns in groupby(data_sets):
        column_count = len(list(columns))
        titles.append(rf"\multicolumn{{{column_count}}}{{c}}{{{_escape_latex(data)}}}")
        rules += rf"\cmidrule(lr){{{first_column}-{first_column + column_count - 1}}}"
        first_column += column_count
    return [_format_row("", titles), rules, metric_row]


def _format_cell(table: Table, row: Row, column: str) -> str:
    if (mean := row.compute_mean(column)) is None:
        return "--"
    # Scores that are equal after rounding have the same rank.
    ranked_scores = sorted(
        {round(score, 4) for score in _get_rankable_means(table, column).values()}, reverse=True
    )
    styles = dict(zip(ranked_scores, _RANK_STYLES, strict=False)) if len(table.rows) > 1 else {}
    std = row.compute_std(column)
    annotations = _SIGNIFICANCE_MARKS[row.significance_signs.get(column, 0)]
    annotations += "" if std is None else rf"_{{\pm {std:.4f}}}"
    return styles.get(round(mean, 4), "%s") % f"{mean:.4f}" + (
        f"${annotations}$" if annotations else ""
    )


def _format_gain_row(table: Table) -> list[str]:
    """Format the gain of `table.against` (else of the best row) over the best other row."""
    if len(table.rows) < 2:
        return []
    has_reference_row = any(row.label == table.against for row in table.rows)

    def format_gain(column: str) -> str:
        scores = _get_rankable_means(table, column)
        subject = (
            table.against if has_reference_row else max(scores, key=scores.__getitem__, default="")
        )
        subject_score, best_other_score = scores.pop(subject, None), max(scores.values(), default=0)
        return (
            "--"
            if subject_score is None or not best_other_score
            else rf"${100 * (subject_score / best_other_score - 1):+.1f}\%$"
        )

    title = f"gain of {_escape_latex(table.against)}" if has_reference_row else "gain of the best"
    return [r"\midrule", _format_row(title, list(map(format_gain, table.columns)))]


def _get_rankable_means(table: Table, column: str) -> dict[str, float]:
    """Return each method's mean in `column`, or nothing if its metric is not ranked."""
    if column.rpartition(" ")[2].startswith(_UNRANKED_METRICS):
        return {}
    return {row.label: mean for row in table.rows if (mean := row.compute_mean(column)) is not None}


def _format_row(title: str, cells: list[str]) -> str:
    return " & ".join([title, *cells]) + r" \\"


def _escape_latex(text: str) -> str:
    return replace_unprintable(text).translate(_ESCAPES)
