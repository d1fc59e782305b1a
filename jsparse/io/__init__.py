"""From files, strings and ragged lists to batches of a fixed shape.

All of it runs on the host. The formats' libraries come with `pip install 'jsparse[io]'`.
"""

from jsparse.io.archives import load, read_npz, save, write_npz
from jsparse.io.columns import from_arrow
from jsparse.io.edge_lists import read_edge_list
from jsparse.io.example import (
    FixedLenFeature,
    SparseFeature,
    VarLenFeature,
    parse_example,
    serialize_example,
)
from jsparse.io.keys import as_keys
from jsparse.io.matrix_market import read_matrix_market, write_matrix_market
from jsparse.io.padding import Batch, pad_batch
from jsparse.io.slicing import batches, unbatch
from jsparse.io.streams import batch_examples, collate, read_examples
from jsparse.io.strings import hash_bucket, string_split
from jsparse.io.svmlight import read_svmlight, write_svmlight
from jsparse.io.tfrecord import read_tfrecord, write_tfrecord
from jsparse.io.vocabulary import Vocabulary
from jsparse.io.wire import deserialize_many_sparse, serialize_many_sparse, serialize_sparse

__all__ = [
    "Batch",
    "FixedLenFeature",
    "SparseFeature",
    "VarLenFeature",
    "Vocabulary",
    "as_keys",
    "batch_examples",
    "batches",
    "collate",
    "deserialize_many_sparse",
    "from_arrow",
    "hash_bucket",
    "load",
    "pad_batch",
    "parse_example",
    "read_edge_list",
    "read_examples",
    "read_matrix_market",
    "read_npz",
    "read_svmlight",
    "read_tfrecord",
    "save",
    "serialize_example",
    "serialize_many_sparse",
    "serialize_sparse",
    "string_split",
    "unbatch",
    "write_matrix_market",
    "write_npz",
    "write_svmlight",
    "write_tfrecord",
]
