"""Render the README's chart from the tables in docs/, so that both show the same values."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
HIGHLIGHT_COLOUR, DEFAULT_COLOUR = "#1b7f5c", "#b5bcc4"


def read_markdown_table(page: str, heading: str) -> list[list[str]]:
    """Return the body rows of the first table under `heading` in `page`."""
    section = (DOCS / page).read_text("utf-8").split(f"## {heading}")[1]
    lines = next(block for block in section.split("\n\n") if block.startswith("|")).splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def draw_bars(
    axes: plt.Axes, title: str, values: dict[str, float], highlighted: set[str], label_format: str
) -> None:
    colours = [HIGHLIGHT_COLOUR if name in highlighted else DEFAULT_COLOUR for name in values]
    axes.bar_label(
        axes.barh(list(values), values.values(), color=colours), fmt=label_format, padding=3
    )
    axes.set(xticks=[], xlim=(0, 1.15 * max(values.values())))
    axes.set_title(title, loc="left", fontsize=11)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


steps = read_markdown_table("performance.md", "A training step")
ratios = {"WarpRec": 1.0} | {row[0]: float(row[5].rstrip("x")) for row in steps if row[5]}
del ratios["NTCF"]  # WarpRec has no NTCF, so this ratio is against a different method.
ensemble_row = next(
    row
    for row in read_markdown_table("results.md", "The best recommendations")
    if row[0] == "Amazon-CD"
)
published = {
    f"{row[0]}, published": float(row[-2])
    for row in read_markdown_table("results.md", "The HRCF paper's Table 2")
    if row[0] in ("HRCF", "HGCF", "LightGCN", "CML", "WRMF", "NGCF")
}
recalls = {"arborec auto, ensemble": float(ensemble_row[2])} | dict(
    sorted(published.items(), key=lambda p: -p[1])
)

figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 2.7), layout="constrained")
draw_bars(
    left, "Training steps per second, against WarpRec", ratios, {*ratios} - {"WarpRec"}, "%.1fx"
)
draw_bars(right, "Recall@20 on Amazon-CD", recalls, {"arborec auto, ensemble"}, "%.3f")
figure.savefig(DOCS / "images/headline.png", dpi=160)
