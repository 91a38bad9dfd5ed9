"""Render a run or a comparison as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Iterator
from html import escape
from pathlib import Path

from arborec.datamodules.split import format_sizes
from arborec.errors import ArborecError, require_extra
from arborec.files import (
    hold_write_lock,
    normalize_path,
    require_new_file,
    stage_directory,
    write_atomically,
)
from arborec.studies import formats, plots
from arborec.studies.drawing import Chart, assign_colours, render_chart
from arborec.studies.method_grid import slugify_label
from arborec.studies.table import Table
from arborec.training.run_directory import RunDirectory

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #223; max-width: 76rem; margin: 2rem auto;
  padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin: 2rem 0 .5rem } p, summary { color: #556 }
table { border-collapse: collapse; font-size: 13px; width: 100% }
th, td { padding: .3rem .6rem; text-align: left; white-space: nowrap;
  border-bottom: 1px solid #dde }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em; border-radius: 2px }
.wide { overflow-x: auto } .key span { margin-right: 1.2em; display: inline-block; font-size: 13px }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(22rem, 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
"""
_SECTIONS = {
    "Varied options": plots.build_varied_option_charts,
    "Learning curves": plots.build_learning_curves,
    "Loss terms": plots.build_loss_curves,
    "Test recall by group": plots.build_group_recall_charts,
    "Diagnostics": plots.build_diagnostic_charts,
}


def report(
    folder: str | Path, out: str | Path | None = None, charts: str | Path | None = None
) -> Path:
    """Write an HTML report on a run or a comparison, and return its path.

    Args:
        folder: The directory of the run or comparison.
        out: A new file to write, in place of `report.html` in `folder`.
        charts: A new or empty directory that receives each chart as an SVG file.
    """
    require_extra("matplotlib", "report", "a report")
    directory = normalize_path(folder)
    target = normalize_path(out) if out else directory / "report.html"
    if out:
        require_new_file(target)
    if (directory / "update.json").is_file():
        raise ArborecError(
            f"{directory} is an update, which has no test scores; "
            "report on the run of `train` or `auto` that it was updated from"
        )
    table = Table.from_directory(directory)
    with hold_write_lock(target), write_atomically(target) as temporary_path:
        if out:
            require_new_file(target)  # Another writer may have created it before the lock.
        temporary_path.write_text(render_page(table, directory.resolve().name), "utf-8")
        if charts:
            with stage_directory(normalize_path(charts)) as temporary_directory:
                for name, svg in render_chart_files(table).items():
                    (temporary_directory / name).write_bytes(svg)
    return target


def render_page(table: Table, name: str) -> str:
    title = escape(name)
    colours = assign_colours([row.label for row in table.rows])
    header, *rows = ([escape(cell) for cell in row] for row in formats.format_cells(table))
    swatches = [f'<i style="background:{colours[row.label]}"></i>' for row in table.rows]
    labelled_rows = [
        [swatch + row[0], *row[1:]] for swatch, row in zip(swatches, rows, strict=True)
    ]
    by_data = table.by_data or {"": table}
    descriptions = (escape(_describe_data(subtable)) for subtable in by_data.values())
    body = [
        f"<h1>{title}</h1><p>{'<br>'.join(descriptions)}</p>",
        f'<div class="wide"><table>{_render_row("th", header)}',
        *(_render_row("td", row) for row in labelled_rows),
        f"</table></div><p>{escape(formats.format_caption(table))}</p>",
    ]
    if table.unfinished:
        body.append(f"<p>Unfinished, and left out: {escape(', '.join(table.unfinished))}.</p>")
    legend = "".join(f"<span>{row[0]}</span>" for row in labelled_rows)
    for data, subtable in by_data.items():
        body += _render_sections(subtable, f"{escape(data)}: " if data else "", legend, colours)
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title} · Arborec</title><style>{_STYLE}</style>"
    )
    return "\n".join([head, *body, "</html>\n"])


def _describe_data(table: Table) -> str:
    metrics, config = (
        table.rows[0].metrics[0],
        RunDirectory(table.rows[0].run_directories[0]).read_config(),
    )
    sizes = format_sizes(metrics["data"])
    return f"{Path(config['data']).name}: {sizes}; split {metrics['fingerprint']}"


def _render_sections(
    table: Table, prefix: str, legend: str, colours: dict[str, str]
) -> Iterator[str]:
    """Yield the HTML of one data set's charts and configs."""
    for heading, build_charts in _SECTIONS.items():
        if figures := "".join(_render_figure(chart, colours) for chart in build_charts(table.rows)):
            # A varied-option series spans several rows, so the rows' legend does not apply.
            section_legend = "" if build_charts is plots.build_varied_option_charts else legend
            yield f'<h2>{prefix}{heading}</h2><div class="key">{section_legend}</div>'
            yield f'<div class="charts">{figures}</div>'
    yield f"<h2>{prefix}Configs</h2>"
    for row in table.rows:
        text = escape(RunDirectory(row.run_directories[0]).read_text("config.yaml") or "")
        yield f"<details><summary>{escape(row.label)}</summary><pre>{text}</pre></details>"


def render_chart_files(table: Table) -> dict[str, bytes]:
    """Return each chart as SVG with a legend, keyed by file name."""
    return {
        f"{slugify_label(f'{data} {chart.title}').lower()}.svg": render_chart(chart)
        for data, subtable in (table.by_data or {"": table}).items()
        for build_charts in _SECTIONS.values()
        for chart in build_charts(subtable.rows)
    }


def _render_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _render_figure(chart: Chart, colours: dict[str, str]) -> str:
    title, svg = chart.title, render_chart(chart, colours)
    image = f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{image}</figure>"
