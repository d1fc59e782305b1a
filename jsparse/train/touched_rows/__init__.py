"""Runs a step that was written for dense gradients on just the rows that a sparse one touches.

The step is traced once, as if every gradient were dense. `analysis.py` finds what in that program
holds a table's rows, and `evaluation.py` hands the work on those to the row update.
"""

from jsparse.train.touched_rows.evaluation import step_on_touched_rows
from jsparse.train.touched_rows.refusals import WholeTableError

__all__ = ["WholeTableError", "step_on_touched_rows"]
