"""The descriptions of a collection's tables and features."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import DTypeLike, Shape
from jsparse._core.checks import as_size, require_choice
from jsparse.kernels.pool.combiners import Combiner
from jsparse.tables.key_index import KeyIndex, as_key_index
from jsparse.train.interop import Transformation
from jsparse.train.optimizer import Optimizer


@dataclasses.dataclass(frozen=True)
class TableConfig:
    """An embedding table of a `TableCollection`.

    Args:
        vocabulary_size: The number of rows.
        dim: The width of a row.
        initializer: `initializer(key, shape, dtype)`, as in `jax.nn.initializers`. By default,
            normal with a standard deviation of `dim ** -0.5`.
        optimizer: The table's rule, or a result of `lazy`. By default, that of the collection.
        combiner: How a bag becomes one row; see `jsparse.embedding_lookup_sparse`.
        name: What checkpoints call the table. It also seeds its initial values.
        dtype: A floating-point dtype.
        sharded: Whether its rows are split over the collection's mesh, rather than whole on every
            device. By default they are if it takes more than 1 MiB.
        keyed: True makes a table whose features are keys, which get their rows as they come; see
            `TableCollection.assign`. For other options than the default, pass a `KeyIndex` whose
            capacity is `vocabulary_size`.

    Examples:
        >>> jsparse.train.TableConfig(1000, 16, combiner="sum", name="items").dim
        16
    """

    vocabulary_size: int
    dim: int
    initializer: Callable[..., Array] | None = None
    optimizer: Optimizer | Transformation | None = None
    combiner: Combiner = "mean"
    _: dataclasses.KW_ONLY
    name: str
    dtype: DTypeLike = np.float32
    sharded: bool | None = None
    keyed: bool | KeyIndex = False

    def __post_init__(self) -> None:
        for field in ("vocabulary_size", "dim"):
            vars(self)[field] = as_size(getattr(self, field), field)
            if getattr(self, field) == 0:
                raise ValueError(f"`{field}` of table {self.name!r} is 0, but must be positive.")
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"`name` is {self.name!r}, but must be a string that is not empty.")
        if not jnp.issubdtype(self.dtype, jnp.floating):
            raise TypeError(f"`dtype` is {self.dtype}, but must be a floating-point dtype.")
        require_choice(self.combiner, get_args(Combiner), "combiner")
        require_optimizer(self.optimizer)
        as_key_index(self.keyed, self.vocabulary_size)
        vars(self)["dtype"] = np.dtype(self.dtype)


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    """An input of a `TableCollection`. Several features may share a table.

    Args:
        table: The table that its ids refer to.
        max_sequence_length: 0 combines an example's ids into one row. Otherwise the result has
            this many rows an example, one for each position: later ones are cut off, and missing
            ones are zero.

    Examples:
        >>> items = jsparse.train.TableConfig(1000, 16, name="items")
        >>> jsparse.train.FeatureConfig(items, max_sequence_length=20).table.name
        'items'
    """

    table: TableConfig
    max_sequence_length: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableConfig):
            raise TypeError(f"`table` must be a TableConfig, but is a {type(self.table).__name__}.")
        vars(self)["max_sequence_length"] = as_size(self.max_sequence_length, "max_sequence_length")


def default_initializer(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Rows whose expected squared norm is one."""
    return jax.nn.initializers.normal(shape[1] ** -0.5)(key, shape, dtype)


def key_of_table(key: Array, name: str) -> Array:
    """A table's random numbers do not depend on which other tables there are."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | Transformation | None):
        raise TypeError(
            f"`optimizer` is a {type(optimizer).__name__}, but must be one of jsparse's, such as "
            "jsparse.train.adagrad(0.1) or jsparse.train.lazy(optax.adam(0.1))."
        )
