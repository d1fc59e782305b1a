"""`grad` and `value_and_grad` with row-sparse results."""

from jsparse.autodiff.api import grad, value_and_grad

__all__ = ["grad", "value_and_grad"]
