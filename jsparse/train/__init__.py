"""Optimisers that update only the rows that a gradient touches."""

from jsparse.train.optimizer import Optimizer, State
from jsparse.train.rules import adagrad, adam, ftrl, sgd

__all__ = ["Optimizer", "State", "adagrad", "adam", "ftrl", "sgd"]
