"""What a table can be besides one array: part of a collection, or split over devices."""

from jsparse.tables import state_dicts  # noqa: F401
from jsparse.tables.collection import FeatureConfig, TableCollection, TableConfig
from jsparse.tables.sharding import init_table, interleave
from jsparse.tables.stacks import Tables, stack_tables, unstack_tables

__all__ = [
    "FeatureConfig",
    "TableCollection",
    "TableConfig",
    "Tables",
    "init_table",
    "interleave",
    "stack_tables",
    "unstack_tables",
]
