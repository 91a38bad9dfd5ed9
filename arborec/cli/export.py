"""`arborec export`."""

import json

import numpy as np

from arborec.cli.flags import Parser
from arborec.errors import ArborecError
from arborec.files import normalize_path, stage_directory
from arborec.serving.scorers import Embeddings
from arborec.serving.store import SavedModel


def main(arguments: list[str]) -> None:
    parser = Parser(
        "export",
        "Write users.npy and items.npy, whose inner product gives the model's ranking, "
        "and ids.json with the id of each row.",
        "RUN [--out DIRECTORY]",
    )
    parser.add_argument(
        "run", type=normalize_path, metavar="RUN", help="a run directory, or its model/"
    )
    parser.add_argument(
        "--out", type=normalize_path, metavar="DIRECTORY", help="a new directory [RUN/export]"
    )
    flags = parser.parse_args(arguments)
    model, output_directory = SavedModel.read(flags.run), flags.out or flags.run / "export"
    if not isinstance(model.scorer, Embeddings):
        raise ArborecError(
            f"the model in {flags.run} has no vectors whose inner product gives its ranking; "
            "use `arborec recommend --all --out FILE`, or train a backbone or --baseline wrmf"
        )
    users, items = model.scorer.users, model.scorer.items
    ids = {"users": model.users["id"][: len(users)], "items": model.items["id"][: len(items)]}
    with stage_directory(output_directory) as staging_directory:
        np.save(staging_directory / "users.npy", users)
        np.save(staging_directory / "items.npy", items)
        ids_json = json.dumps({name: column.to_pylist() for name, column in ids.items()})
        (staging_directory / "ids.json").write_text(ids_json)
    counts = f"{len(users):,} users and {len(items):,} items"
    print(f"{counts} of width {items.shape[1]} in {output_directory}")
