"""Reads Criteo's click logs."""

from pathlib import Path

import pandas as pd

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *COUNTS, *CATEGORIES]
LAYOUT = "A row is a label of 0 or 1, 13 whole numbers and 26 categories, with tabs and no header."


def read_log(path: Path, rows: int) -> pd.DataFrame:
    """The first rows. A missing count is NaN, and a missing category is the empty string."""
    try:
        # Unlike the default engine, this one tells a cell that is cut off from an empty one.
        table = pd.read_csv(
            path, sep="\t", header=None, nrows=rows, dtype=str, na_filter=False, engine="python"
        )
        return _checked(table.apply(lambda column: column.str.strip()))
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"{path}: {error}\n{LAYOUT}") from None


def _checked(table: pd.DataFrame) -> pd.DataFrame:
    is_filled = table.fillna("") != ""
    if table.shape[1] < len(COLUMNS) or is_filled.iloc[:, len(COLUMNS) :].any(axis=None):
        raise ValueError(f"there are {table.shape[1]} columns.")
    table = table[is_filled.any(axis=1)].iloc[:, : len(COLUMNS)].set_axis(COLUMNS, axis=1)
    numbers = table[["label", *COUNTS]].apply(pd.to_numeric, errors="coerce").astype(float)
    is_bad = table.isna()
    is_bad["label"] |= ~numbers["label"].isin([0, 1])
    is_bad[COUNTS] |= (numbers[COUNTS] % 1 != 0) & (table[COUNTS] != "")
    if is_bad.any(axis=None):
        row, column = is_bad.stack().idxmax()
        cell = table.at[row, column]
        fault = "is cut off" if pd.isna(cell) else f"is {cell!r}"
        raise ValueError(f"in row {row + 1}, {column} {fault}.")
    return table.assign(**numbers)
