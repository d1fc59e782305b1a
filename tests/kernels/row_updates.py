"""The row update on plain functions, for the kernels' tests."""

from jsparse.kernels.row_update import kernel, rule
from jsparse.kernels.row_update.rule import Role, RowUpdate


def update_rows(function, arrays, terms, clock, last_role=Role.REAL):
    roles = (*[Role.REAL] * (len(arrays) - 1), last_role)
    return kernel.update_rows(RowUpdate(function, roles, clock), arrays, terms)


def update_all_rows(function, arrays, gradient, clock):
    update = RowUpdate(function, (Role.REAL,) * len(arrays), clock)
    return rule.update_all_rows(update, arrays, gradient)
