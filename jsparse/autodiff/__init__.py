"""`grad` and `value_and_grad` with row-sparse results, and `explain`."""

from jsparse.autodiff.api import grad, value_and_grad
from jsparse.autodiff.explanation.api import Explanation, explain

__all__ = ["Explanation", "explain", "grad", "value_and_grad"]
