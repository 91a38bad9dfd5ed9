"""`arborec data`: what was read, dropped and split, without training."""

import json

lazy import numpy as np

from arborec.cli.flags import Parser
from arborec.datamodules.catalogue import CATALOGUE
from arborec.datamodules.options import SPLIT_NAMES, DataSettings
from arborec.files import normalize_path, require_empty_directory
from arborec.settings import get_section
lazy from arborec.curvature import DEFAULT_TAU, compute_curvature, compute_depth_shift
lazy from arborec.datamodules.export import write_split
lazy from arborec.datamodules.load import load_split
lazy from arborec.datamodules.split import Split


def main(arguments: list[str]) -> None:
    parser = Parser("data", "Show what is read, dropped and split.", "[DATA ...] [options]")
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument(
        "source",
        nargs="*",
        default=[],
        metavar="DATA",
        help=f"files, a directory or: {', '.join(CATALOGUE)}",
    )
    source_group.add_argument(
        "--data", nargs="+", help="the same, as in `train` [grocery; with --data.train, .]"
    )
    parser.add_argument("--json", action="store_true", help="print only the counts, as JSON")
    parser.add_argument(
        "--out", type=normalize_path, metavar="DIRECTORY", help="write the split there"
    )
    parser.add_argument(
        "--format",
        choices=["tsv", "adjacency"],
        default="tsv",
        help="for --out: rows of ids, or LightGCN's lists of indices [%(default)s]",
    )
    parser.add_settings("data", DataSettings, prefix="data.")
    flags = parser.parse_args(arguments)
    settings = DataSettings.parse(get_section(vars(flags), "data"), "data.")

    if flags.out:
        require_empty_directory(flags.out)
    default_source = "." if settings.split_files else "grocery"
    split = load_split(flags.source or flags.data or default_source, settings)
    if flags.out:
        write_split(split, flags.out, flags.format)
    print(json.dumps(split.get_sizes()) if flags.json else _format_report(split))


def _format_report(split: Split) -> str:
    counts, train = split.get_sizes(), split.merge_splits("train")
    matrices = {name: getattr(split, name) for name in SPLIT_NAMES}
    density = split.merge_splits(*SPLIT_NAMES).nnz / (counts["users"] * counts["items"])
    shifts = compute_depth_shift(compute_curvature(train))
    depth_fractions = np.bincount(shifts + 1, minlength=3) / len(shifts)
    steps = {name: step_counts for name, *step_counts in split.steps}
    sizes = {
        name: [np.count_nonzero(matrix.sum(axis)) for axis in (1, 0)] + [counts[name]]
        for name, matrix in matrices.items()
    }
    degrees = {
        name: np.quantile(train.sum(axis), [0, 0.5, 0.9, 0.99, 1], method="nearest").tolist()
        for name, axis in (("users", 1), ("items", 0))
    }
    statistics = {
        "Sparsity": f"{1 - density:.3%}",
        "Held out, not in train": "{users_not_in_train:,} users, {items_not_in_train:,} items",
        "Test pairs also in train": "{test_pairs_in_train:,}",
        f"NTCF depths (tau {DEFAULT_TAU})": "L-1: {:.1%}, L: {:.1%}, L+1: {:.1%}".format(
            *depth_fractions
        ),
        "Fingerprint": split.fingerprint,
    }
    blocks = [
        "\n".join(f"Read {line}" for line in split.sources),
        _format_table("After dropping", ["users", "items", "rows", "dropped"], steps),
        _format_table("Part", ["users", "items", "rows"], sizes),
        "\n".join(split.format_periods()),
        _format_table("Degree in train", ["min", "median", "90%", "99%", "max"], degrees),
        "\n".join(f"{name:<28}{text.format_map(counts)}" for name, text in statistics.items()),
    ]
    return "\n\n".join(filter(None, blocks))


def _format_table(title: str, headers: list[str], rows: dict[str, list]) -> str:
    lines = {title: headers} | {
        f"  {name}": [f"{value:,.0f}" for value in row] for name, row in rows.items()
    }
    width = max(32, *map(len, lines))
    return "\n".join(
        f"{name:<{width}}" + "".join(f"{cell:>11}" for cell in row) for name, row in lines.items()
    )
