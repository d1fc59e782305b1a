"""What a table can be besides one array: part of a collection, keyed, split or quantised.

Also files of tables, and the deltas that keep a server's copy of them up to date.
"""

from jsparse.tables import exporting, state_dicts  # noqa: F401
from jsparse.tables.changes import Changes
from jsparse.tables.collection import TableCollection
from jsparse.tables.configs import FeatureConfig, TableConfig
from jsparse.tables.files import load, save
from jsparse.tables.growth import grow
from jsparse.tables.key_index import KeyIndex
from jsparse.tables.key_shards import KeyState
from jsparse.tables.quantization import quantize
from jsparse.tables.quantized import QuantizedTable
from jsparse.tables.replica import Replica
from jsparse.tables.sharding import init_table, interleave
from jsparse.tables.stacks import Tables, stack_tables, unstack_tables
from jsparse.tables.table_keys import KeyRows, TableKeys

__all__ = [
    "Changes",
    "FeatureConfig",
    "KeyIndex",
    "KeyRows",
    "KeyState",
    "QuantizedTable",
    "Replica",
    "TableCollection",
    "TableConfig",
    "TableKeys",
    "Tables",
    "grow",
    "init_table",
    "interleave",
    "load",
    "quantize",
    "save",
    "stack_tables",
    "unstack_tables",
]
