"""The rows that the manual shows: those that a user would choose a library by, losses included."""

from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    module: str
    table: str
    work: str
    only: str = ""  # What makes the module measure this row, if `work` does not.
    is_in_readme: bool = False


_BAGS = "pooled lookup"
HEADLINES = (
    Headline("Adagrad step", "training", "Training", "Adagrad step, width 64", is_in_readme=True),
    Headline("Adam step", "training", "Training", "Adam step", is_in_readme=True),
    Headline(
        "optax's Adagrad step, in `lazy`",
        *("training", "Training", "optax's Adagrad in `lazy`"),
        is_in_readme=True,
    ),
    Headline("Adagrad step, 26 tables", "collection", "Collection", "Adagrad, width 64"),
    Headline("finding the rows of 64-bit keys", "keys", "Keys", "`find`"),
    Headline(
        _BAGS,
        *("training", "Lookups", f"{_BAGS}, padded, width 64"),
        only=f"{_BAGS}, width 64",
        is_in_readme=True,
    ),
    Headline(
        f"{_BAGS}, width 1, from a `SparseTensor`",
        *("training", "Lookups", f"{_BAGS}, SparseTensor, width 1"),
        only=f"{_BAGS}, width 1",
    ),
    Headline(f"{_BAGS}, 8 bits", "serving", "Serving", f"{_BAGS}, 8 bits", only="pooled"),
    Headline("sparse times dense", "matmul", "Products", "prepared, uniform, width 64"),
    Headline(
        "sparse times dense, with both gradients",
        *("matmul", "Products", "with both gradients, uniform, width 64"),
        is_in_readme=True,
    ),
    Headline("GCN epoch", "gcn", "GCN", "GCN epoch, 64 hidden units"),
    Headline(
        "graph attention layer",
        *("messages", "Messages", "attention layer, 8 heads of 8"),
        is_in_readme=True,
    ),
    Headline("sampling neighbours", "graphs", "Neighbour sampling", "uniform"),
    Headline(
        "Cholesky solve",
        *("linalg", "Refactor and solve", "grid 500 x 500"),
        only="Refactor and solve: grid",
    ),
    Headline("six largest eigenpairs", "eigen", "Largest eigenpairs", "bcsstk13", only="Largest"),
    Headline(
        "picking 512 rows, outside `jit`", "eager", "Outside jit", "512 rows of soc-Slashdot0902"
    ),
)
