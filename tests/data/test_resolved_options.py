"""Reading new files as earlier files were read."""

import pyarrow as pa
import pytest

from arborec.datamodules.interactions import Interactions
from arborec.datamodules.options import DataSettings
from arborec.datamodules.readers import read_source_tables
from arborec.datamodules.readers.values import merge_resolved_options
from arborec.errors import ArborecError

IDS = {"customer_id": [1, 2, 3], "sku": ["a", "a", "a"]}


def resolve_options(columns, earlier_options=(), **options):
    settings = DataSettings(**options).with_resolved_options(dict(earlier_options))
    readings = read_source_tables(pa.table(IDS | columns), settings)
    return merge_resolved_options(readings, Interactions.from_table(readings[0].table))


def test_rejected_name_column_is_recorded_as_ignored():
    options = resolve_options({"name": ["Ann", "Bo", "Cy"], "date": [1_700_000_000_000] * 3})
    assert options == {
        "user": "customer_id",
        "item": "sku",
        "rating": "ignore",
        "time": "date",
        "time_unit": "ms",
        "name": "ignore",
    }
    new_columns = {"name": ["Ann"] * 3, "date": [1_700_000_000] * 3}
    assert resolve_options(new_columns, options)["name"] == "ignore"
    assert resolve_options(new_columns, options, name="name")["name"] == "name"


def test_recorded_column_wins_over_detection_and_only_names_have_no_fallback():
    options = resolve_options({"title": ["Tea"] * 3, "stars": [5] * 3})
    actual = resolve_options({"item_id": [7] * 3, "name": ["Ann"] * 3, "rating": [5] * 3}, options)
    assert (actual["item"], actual["rating"], actual["name"]) == ("sku", "rating", "ignore")


def test_recorded_time_column_is_required():
    with pytest.raises(ArborecError, match="no time column"):
        resolve_options({}, {"time": "date"})
    assert resolve_options({}, {"time": "date"}, time="ignore")["time"] == "ignore"
