"""What a table can be besides one array: part of a collection, keyed, or split over devices."""

from jsparse.tables import state_dicts  # noqa: F401
from jsparse.tables.collection import TableCollection
from jsparse.tables.configs import FeatureConfig, TableConfig
from jsparse.tables.growth import grow
from jsparse.tables.key_index import KeyIndex
from jsparse.tables.key_shards import KeyState
from jsparse.tables.sharding import init_table, interleave
from jsparse.tables.stacks import Tables, stack_tables, unstack_tables
from jsparse.tables.table_keys import KeyRows, TableKeys

__all__ = [
    "FeatureConfig",
    "KeyIndex",
    "KeyRows",
    "KeyState",
    "TableCollection",
    "TableConfig",
    "TableKeys",
    "Tables",
    "grow",
    "init_table",
    "interleave",
    "stack_tables",
    "unstack_tables",
]
