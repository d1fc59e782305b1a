"""The optimisers. Each is a rule for one row, in plain JAX. Checkpoints name their state."""

from jsparse.train.rules.descent import keras_momentum, proximal_sgd, sgd
from jsparse.train.rules.running_means import adadelta, adam, adamw, amsgrad, rmsprop
from jsparse.train.rules.running_sums import (
    adagrad,
    adagrad_da,
    ftrl,
    proximal_adagrad,
    rowwise_adagrad,
)

__all__ = [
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
