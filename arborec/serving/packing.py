"""Serialization of scorers and tables to arrays, JSON and bytes, without pickle."""

from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from arborec.errors import ArborecError
from arborec.ids import ID_TYPE
from arborec.serving import scorers
from arborec.serving.scorers import Scorer

Arrays = dict[str, np.ndarray]

# These names are stored, and so are the names of each class's fields.
_SCORER_TYPES: dict[str, type] = {
    "embeddings": scorers.Embeddings,
    "factors": scorers.Factors,
    "item_scores": scorers.ItemScores,
    "sparse_weights": scorers.SparseWeights,
    "dense_weights": scorers.DenseWeights,
    "graph_filter": scorers.GraphFilter,
    "blend": scorers.Ensemble,
}
_CSR_ARRAYS = ("data", "indices", "indptr")


def pack_value(value: Any, name: str, arrays: Arrays) -> Any:
    """Return a scorer, or a value in one, as JSON. Its arrays are added to `arrays` as `name`."""
    if isinstance(value, Scorer):
        type_name = next((key for key, cls in _SCORER_TYPES.items() if type(value) is cls), None)
        if type_name is None:
            raise ArborecError(
                f"a model directory cannot hold a {type(value).__name__}; "
                "return one of the scorers in arborec.serving.scorers"
            )
        keys = [field.name for field in fields(_SCORER_TYPES[type_name])]
        packed = {key: pack_value(getattr(value, key), f"{name}.{key}", arrays) for key in keys}
        return {"kind": type_name} | packed
    if isinstance(value, list | tuple):
        return [pack_value(entry, f"{name}.{index}", arrays) for index, entry in enumerate(value)]
    if isinstance(value, csr_array):
        csr_arrays = [
            pack_value(getattr(value, key), f"{name}.{key}", arrays) for key in _CSR_ARRAYS
        ]
        return {"kind": "sparse", "shape": list(map(int, value.shape)), "arrays": csr_arrays}
    if not isinstance(value, str) and not np.isfinite(value).all():
        raise ArborecError(
            f"the model's {name} holds values that are not finite, so it is not saved; "
            "if it was trained, lower --lr"
        )
    if isinstance(value, np.ndarray):
        arrays[name] = value
        return {"kind": "array", "name": name}
    return value.item() if isinstance(value, np.generic) else value


def unpack_value(packed: Any, arrays: Arrays) -> Any:
    if isinstance(packed, list):
        return tuple(unpack_value(entry, arrays) for entry in packed)
    if not isinstance(packed, dict):
        return packed
    values = {name: unpack_value(entry, arrays) for name, entry in packed.items()}
    type_name = values.pop("kind")
    if type_name == "array":
        return arrays[values["name"]]
    if type_name == "sparse":
        return csr_array(values["arrays"], values["shape"])
    return _SCORER_TYPES[type_name](**values)


def serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def deserialize_table(content: bytes) -> pa.Table:
    """Read a table of ids and names, with every column cast to `ID_TYPE`."""
    table = pa.ipc.open_file(content).read_all()
    return table.cast(pa.schema(dict.fromkeys(table.column_names, ID_TYPE)))
