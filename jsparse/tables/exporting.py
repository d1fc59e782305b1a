"""Lets a serialised `jax.export` model take and return our pytrees.

Models store these names and this JSON, so neither can change.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import export

from jsparse._core.aliases import PyTree
from jsparse._core.dimensions import is_symbolic
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.keys.chains import Chains
from jsparse.tables.key_shards import KeyShards, KeyState
from jsparse.tables.quantized import QuantizedTable
from jsparse.tables.stacks import Stack, Tables
from jsparse.tables.table_keys import KeyRows, TableKeys

_register_in_jax = export.register_pytree_node_serialization
_from_children: dict[type, Callable[..., object]] = {}


def _register(
    cls: type,
    to_json: Callable[..., Any],
    from_json: Callable[[Any], PyTree],
    make: Callable[..., object],
) -> None:
    """`to_json` gets the static parts, which `from_json` gives back. `make` gets all parts."""
    _from_children[cls] = lambda static, children: make(*children, *static)
    _register_in_jax(
        cls,
        serialized_name=f"jsparse.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(to_json(*static)).encode(),
        deserialize_auxdata=lambda data: from_json(json.loads(data)),
        from_children=_from_children[cls],
    )


@functools.wraps(_register_in_jax)
def _register_even_ours(nodetype: type, *, serialized_name: str, **options: Any) -> type:
    # Programs for release 0.1 register our types themselves, and JAX takes a type only once. An
    # empty class takes their name, so that the models which they stored still open.
    if nodetype not in _from_children:
        return _register_in_jax(nodetype, serialized_name=serialized_name, **options)
    if serialized_name != f"jsparse.{nodetype.__name__}":
        options["from_children"] = options.get("from_children") or _from_children[nodetype]
        _register_in_jax(
            type(nodetype.__name__, (), {}), serialized_name=serialized_name, **options
        )
    return nodetype


def _shape_to_json(*shape: int) -> tuple[int, ...]:
    if is_symbolic(*shape):
        raise ValueError(
            f"A model cannot take or return a SparseTensor of the symbolic shape {shape}. Pass its "
            "indices and values as arrays, and make the tensor inside the model."
        )
    return shape


def _stack_to_json(stack: Stack) -> list[object]:
    if stack.mesh is not None:
        raise ValueError(
            f"The tables {list(stack.names)} are on a mesh, which a serialised model cannot hold. "
            "Export with what jsparse.tables.load gives, or pass their leaves."
        )
    return [stack.names, stack.sizes]


def _stack_from_json(names: list[str], sizes: list[int]) -> Stack:
    return Stack(tuple(names), tuple(sizes), None, ())


_register(
    SparseTensor,
    _shape_to_json,
    tuple,
    lambda indices, values, compressed, *shape: SparseTensor._unchecked(
        indices, values, shape, compressed
    ),
)
_register(
    QuantizedTable,
    lambda bits, dtype, row_shape: [bits, dtype.name, row_shape],
    lambda x: (x[0], jnp.dtype(x[1]), tuple(x[2])),
    QuantizedTable,
)
_register(
    Tables,
    lambda layout: list(map(_stack_to_json, layout)),
    lambda stacks: (tuple(_stack_from_json(*x) for x in stacks),),
    Tables,
)
_register(
    TableKeys,
    lambda shards: [[_stack_to_json(x.stack), x.admit_after, x.evict] for x in shards],
    lambda shards: (tuple(KeyShards(_stack_from_json(*x), *rest) for x, *rest in shards),),
    TableKeys,
)
_register(KeyRows, lambda: [], tuple, KeyRows)
for _named in (Chains, CompressedRows, KeyState):
    export.register_namedtuple_serialization(_named, serialized_name=f"jsparse.{_named.__name__}")
export.register_pytree_node_serialization = _register_even_ours
