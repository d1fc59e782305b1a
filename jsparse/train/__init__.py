"""Optimisers that update only the rows that a gradient touches."""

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

__all__ = [
    "Optimizer",
    "Slot",
    "State",
    "Step",
    "adadelta",
    "adagrad",
    "adagrad_da",
    "adam",
    "adamw",
    "amsgrad",
    "ftrl",
    "keras_momentum",
    "proximal_adagrad",
    "proximal_sgd",
    "rmsprop",
    "rowwise_adagrad",
    "sgd",
]
