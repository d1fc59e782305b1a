"""Teaches `flax.serialization` our pytrees, under the names that Orbax gives their parts."""

import dataclasses
import functools
from types import ModuleType

import jax.numpy as jnp

from jsparse._core.aliases import PyTree
from jsparse._core.dimensions import as_shape
from jsparse._core.late_imports import when_imported
from jsparse._core.seals import is_sealed, seal, unseal
from jsparse._core.slices import IndexedSlices
from jsparse._core.stacked import StackedTensor
from jsparse._core.tensor import SparseTensor
from jsparse.tables.quantized import QuantizedTable
from jsparse.tables.stacks import Tables
from jsparse.tables.table_keys import TableKeys

_StateDict = dict[str, PyTree]


def _parts_of(flax: ModuleType, x: SparseTensor | IndexedSlices) -> _StateDict:
    keyed, shape = x.tree_flatten_with_keys()
    parts = {key.name: part for key, part in keyed}
    if is_sealed(parts["indices"]):
        parts["indices"] = unseal(parts["indices"])
    return flax.to_state_dict(parts | {"dense_shape": shape})


def _stored_shape(state: _StateDict) -> tuple[int, ...]:
    return as_shape(state["dense_shape"][str(axis)] for axis in range(len(state["dense_shape"])))


def _restore_tensor(flax: ModuleType, target: SparseTensor, state: _StateDict) -> SparseTensor:
    indices, _, layouts = target.tree_flatten()[0]
    if (layouts is None) != (state["layouts"] is None):
        raise ValueError(
            f"The tensor at {flax.current_path()} is prepared in only one of the target and the "
            "stored state. Restore into a target that is like what was saved; see jsparse.prepare."
        )
    parts, _ = target.tree_flatten_with_keys()
    children = [flax.from_state_dict(x, state[key.name], key.name) for key, x in parts]
    tensor = target.tree_unflatten(_stored_shape(state), children)
    return tensor._as_gradient() if is_sealed(indices) else tensor


def _restore_slices(target: IndexedSlices, state: _StateDict) -> IndexedSlices:
    ids, *rest = (state[key.name] for key, _ in target.tree_flatten_with_keys()[0])
    arrays = [None if x is None else jnp.asarray(x) for x in rest]
    sealed = seal(ids, "IndexedSlices ids")
    return IndexedSlices.tree_unflatten(_stored_shape(state), (sealed, *arrays))


def _stacks_of(flax: ModuleType, tables: Tables) -> _StateDict:
    return {"stacks": flax.to_state_dict(tables.stacks)}


def _restore_tables(flax: ModuleType, target: Tables, state: _StateDict) -> Tables:
    if state["stacks"].keys() != target.stacks.keys():
        raise ValueError(
            f"The target at {flax.current_path()} is {target}, but the stored tables have other "
            "names or sizes, or lay on another mesh. To change the mesh, save the result of "
            "jsparse.tables.unstack_tables, and pass what is restored to stack_tables."
        )
    return Tables(flax.from_state_dict(target.stacks, state["stacks"], "stacks"), target.layout)


def _keys_of(flax: ModuleType, index: TableKeys) -> _StateDict:
    return flax.to_state_dict({"states": index.states, "pools": index.pools})


def _restore_keys(flax: ModuleType, target: TableKeys, state: _StateDict) -> TableKeys:
    parts = flax.from_state_dict({"states": target.states, "pools": target.pools}, state)
    return TableKeys(**parts, shards=target.shards)


def _restore_quantized(target: QuantizedTable, state: _StateDict) -> QuantizedTable:
    if state["data"].shape[1:] != target.data.shape[1:]:
        raise ValueError(
            f"The target is {target}, but the stored rows have another width or bits. Restore "
            "into a table that is quantised as the saved one was."
        )
    return dataclasses.replace(target, data=state["data"])


def _register(flax: ModuleType) -> None:
    def bound(function: PyTree) -> PyTree:
        return functools.partial(function, flax)

    for cls, save, restore in [
        (SparseTensor, bound(_parts_of), bound(_restore_tensor)),
        (StackedTensor, bound(_parts_of), bound(_restore_tensor)),
        (IndexedSlices, bound(_parts_of), _restore_slices),
        (Tables, bound(_stacks_of), bound(_restore_tables)),
        (TableKeys, bound(_keys_of), bound(_restore_keys)),
        (QuantizedTable, lambda x: {"data": x.data}, _restore_quantized),
    ]:
        flax.register_serialization_state(cls, save, restore)


when_imported("flax.serialization", _register)
