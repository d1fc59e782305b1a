"""Optimisers that update only the rows that a gradient touches."""

from typing import TYPE_CHECKING

from jsparse.train.accumulation import Accumulator, AccumulatorState
from jsparse.train.averaging import ema
from jsparse.train.combined import Combined, CombinedState
from jsparse.train.lazy_optax import lazy
from jsparse.train.micro_batches import multi_steps
from jsparse.train.optimizer import Optimizer, State
from jsparse.train.row_rule import Slot, Step
from jsparse.train.rules import (
    adadelta,
    adagrad,
    adagrad_da,
    adam,
    adamw,
    amsgrad,
    ftrl,
    keras_momentum,
    proximal_adagrad,
    proximal_sgd,
    rmsprop,
    rowwise_adagrad,
    sgd,
)
from jsparse.train.transforms import (
    all_reduce_gradients,
    apply_updates,
    clip_by_global_norm,
    global_norm,
)

if TYPE_CHECKING:  # `jsparse._released` attaches these.
    from jsparse.tables import (
        FeatureConfig,
        TableCollection,
        TableConfig,
        Tables,
        init_table,
        interleave,
        stack_tables,
        unstack_tables,
    )

__all__ = [
    "Accumulator",
    "AccumulatorState",
    "Combined",
    "CombinedState",
    "FeatureConfig",
    "Optimizer",
    "Slot",
    "State",
    "Step",
    "TableCollection",
    "TableConfig",
    "Tables",
    "adadelta",
    "adagrad",
    "adagrad_da",
    "adam",
    "adamw",
    "all_reduce_gradients",
    "amsgrad",
    "apply_updates",
    "clip_by_global_norm",
    "ema",
    "ftrl",
    "global_norm",
    "init_table",
    "interleave",
    "keras_momentum",
    "lazy",
    "multi_steps",
    "proximal_adagrad",
    "proximal_sgd",
    "rmsprop",
    "rowwise_adagrad",
    "sgd",
    "stack_tables",
    "unstack_tables",
]
