"""Chart data, and its rendering as SVG."""

import io
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import matplotlib
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch

ChartType = Literal["lines", "log", "bars", "dots", "steps"]
# Maps a series label to its x values and y values.
Series = dict[str, tuple[list, list]]

# Without `parse_math`, a $ in a label would start a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "svg.hashsalt": "arborec",
}


class Chart(NamedTuple):
    title: str
    series: Series
    x_label: str
    y_label: str
    chart_type: ChartType


def assign_colours(labels: list[str]) -> dict[str, str]:
    """Return a distinct hex colour for each label."""
    palette = matplotlib.colormaps["tab10" if len(labels) <= 10 else "turbo"]
    positions = (
        np.arange(len(labels)) if len(labels) <= 10 else np.linspace(0.03, 0.97, len(labels))
    )
    return dict(zip(labels, map(matplotlib.colors.to_hex, palette(positions)), strict=True))


def render_chart(chart: Chart, shared_colours: dict[str, str] | None = None) -> bytes:
    """Return `chart` as SVG, with a legend unless `shared_colours` covers all its series."""
    with matplotlib.rc_context(_STYLE):
        return _render_svg(chart, shared_colours)


def _render_svg(chart: Chart, shared_colours: dict[str, str] | None) -> bytes:
    _, series, x_label, y_label, chart_type = chart
    has_shared_legend = shared_colours is not None and series.keys() <= shared_colours.keys()
    colours = (
        shared_colours if shared_colours and has_shared_legend else assign_colours(list(series))
    )
    legend_row_count = 0 if has_shared_legend else -(-len(series) // 2)
    figure = Figure(figsize=(4.6, 2.9 + 0.19 * legend_row_count), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    ticks = list(dict.fromkeys(x for xs, _ in series.values() for x in xs))
    ticks = ticks if isinstance(ticks[0], str) else sorted(ticks)
    bar_width = 0.8 / len(series)
    for series_index, (label, (xs, ys)) in enumerate(series.items()):
        if chart_type == "bars":
            positions = [ticks.index(x) - 0.4 + series_index * bar_width for x in xs]
            axes.bar(positions, ys, bar_width, color=colours[label], align="edge")
            axes.set_xticks(
                range(len(ticks)), [x if isinstance(x, str) else f"{x:g}" for x in ticks]
            )
        elif chart_type == "steps":
            axes.stairs(ys, [*xs, 1], color=colours[label], fill=True)
        else:
            axes.plot(
                xs, ys, "." if chart_type == "dots" else ".-", color=colours[label], markersize=3
            )
    if chart_type == "dots":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    y_values = [y for _, ys in series.values() for y in ys if not np.isnan(y)]
    if chart_type == "log" and y_values and 0 < 10 * min(y_values) < max(y_values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if chart_type in ("lines", "log") and all(x % 1 == 0 for x in ticks):
        axes.locator_params("x", integer=True)
    if legend_row_count:
        handles = [Patch(color=colours[label]) for label in series]
        figure.legend(handles, list(series), loc="outside lower center", ncols=2, frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
