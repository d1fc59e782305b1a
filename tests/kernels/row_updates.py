"""The row update on plain functions, for the kernels' tests."""

import numpy as np

from jsparse.kernels.row_update import kernel, rule, visit
from jsparse.kernels.row_update.rule import Clock, Role, RowUpdate


def update_rows(function, arrays, terms, clock, last_role=Role.REAL):
    roles = (*[Role.REAL] * (len(arrays) - 1), last_role)
    return kernel.update_rows(RowUpdate(function, roles, clock), arrays, terms)


def update_all_rows(function, arrays, gradient, clock):
    update = RowUpdate(function, (Role.REAL,) * len(arrays), clock)
    return rule.update_all_rows(update, arrays, gradient)


def visit_with_reports(arrays, terms):
    """Ignores the first array, reads the second, and updates the third."""

    def function(g, ignored, read, own):
        return [ignored + 1, read + 1, own + g, read * g, (own * g).sum()]

    update = RowUpdate(function, (Role.REAL,) * 3, Clock(np.int32(1), None), frozenset({0, 1}))
    return visit.visit_rows(update, arrays, terms)


def expected_reports(arrays, terms):
    ignored, read, own = arrays
    is_entry = (terms.ids >= 0) & (terms.ids < len(own))
    g, rows = np.zeros_like(own), np.unique(terms.ids[is_entry])
    np.add.at(g, terms.ids[is_entry], terms.values[is_entry])
    padding = min(len(own), len(terms.ids)) - len(rows)
    products = np.pad((read * g)[rows], [(0, padding), (0, 0)])
    return [ignored, read, own + g], [products, np.pad((own * g).sum(1)[rows], (0, padding))]
