"""The native kernels of linear algebra, on sizes that reach every loop, and on corrupt operands."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jsparse
from jsparse.kernels.cholesky import kernel as cholesky
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.spgemm import kernel as spgemm
from jsparse.kernels.triangular import kernel as triangular

from helpers import assert_close, dense_of, random_values
from matrices import grid_laplacian, positive_definite, scrambled, unsymmetric

pytestmark = pytest.mark.parametrize("implementation", ["native"], indirect=True)


def tensor(matrix):
    return jsparse.SparseTensor.from_scipy(scipy.sparse.csr_array(matrix))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_cholesky_with_wide_panels_and_many_tasks(rng, implementation, x64, dtype):
    dense = positive_definite(rng, 600, 0.015, dtype)
    a, b = tensor(dense), random_values(rng, (600, 53), dtype)
    analysis = jsparse.analyze_cholesky(a)
    structure = analysis._structure

    @jax.jit
    def run(values, b):
        def logdet(values):
            entries = jnp.where(structure.sides < 0, 0, values)
            factor, *_ = cholesky.factorize(
                entries, structure.places, structure.panels, 600, structure.size
            )
            return 2 * jnp.log(factor[structure.diagonal].real).sum(), factor

        gradient, factor = jax.grad(logdet, has_aux=True)(values)
        tangent = jax.jvp(logdet, (values,), (values,))[1][1]
        solve = functools.partial(cholesky.solve_factored, factor, structure.panels)
        return gradient, factor, tangent, solve(b), solve(b[:, :4]), solve(b[:, :1])

    gradient, factor, tangent, many, four, one = run(a.values, b)
    order, tolerance = np.asarray(structure.order), 200 * np.finfo(dtype).eps
    expected = np.linalg.solve(dense[order][:, order], b)
    assert_close((many, four, one), (expected, expected[:, :4], expected[:, :1]), tolerance)
    assert_close(tangent, np.asarray(factor) / 2, tolerance)  # The factor grows as the root.
    inverse = np.linalg.inv(dense).T[tuple(np.asarray(a.indices).T)]
    assert_close(gradient, inverse * (1 + np.asarray(structure.sides)), tolerance)


def test_an_accelerator_would_call_the_native_kernel_on_the_host(implementation):
    structure = jsparse.analyze_cholesky(jsparse.diags([4.0, 9.0]), [0, 1])._structure
    operands = (jnp.array([4.0, 9.0]), structure.places, structure.panels)
    factor, *_ = cholesky._factor_kernel._xla("cuda", *operands, order=2, stored=structure.size)
    assert factor[structure.diagonal].tolist() == [2, 3]


@pytest.mark.parametrize("systems", [1, 37])
def test_substitution(rng, implementation, systems):
    dense = unsymmetric(rng, 50, 0.3, np.float32)
    a, b = scrambled(rng, dense), random_values(rng, (50, systems))
    indices, values = np.asarray(a.indices), np.asarray(a.values)
    orders = [np.arange(a.capacity), *np.argsort(indices.T, kind="stable")]
    for order, (lower, transposed) in itertools.product(orders, np.ndindex(2, 2)):
        options = {"lower": bool(lower), "transposed": bool(transposed), "unit_diagonal": False}
        x, diagonal = triangular.substitute(indices[order], values[order], b, **options)
        expected = scipy.linalg.solve_triangular(dense, b, transposed, lower)
        assert_close((x, diagonal), (expected, dense.diagonal()))


def test_substitution_stays_in_bounds_whatever_the_coordinates(rng, implementation):
    a, b = tensor(grid_laplacian(4, np.float32)), np.ones((16, 2), np.float32)
    for transposed in 100 * [False, True]:
        (indices,) = corrupted(rng, [a.indices.ravel()])
        options = {"lower": True, "transposed": transposed, "unit_diagonal": True}
        x, _ = triangular.substitute(indices.reshape(-1, 2), a.values, b, **options)
        dense = dense_of(
            jsparse.SparseTensor(jnp.asarray(indices.reshape(-1, 2)), a.values, a.shape)
        )
        assert_close(x, scipy.linalg.solve_triangular(dense, b, transposed, True, True))


@pytest.mark.parametrize(("rows", "columns", "entries"), [(900, 900, 9000), (30, 2**21, 150)])
def test_products_with_short_long_and_scattered_rows(rng, implementation, rows, columns, entries):
    def random(shape):
        coordinates = rng.integers(0, shape, (entries, 2), np.int32).T
        matrix = scipy.sparse.coo_array((rng.uniform(1, 2, entries), tuple(coordinates)), shape)
        return matrix.astype(np.float32)

    a, b, shape = random((rows, rows)), random((rows, columns)), (rows, rows, columns)
    left, right = Pattern(*a.coords), Pattern(*b.coords)
    expected = (a.tocsr() @ b.tocsr()).sorted_indices().tocoo()

    @jax.jit
    def run(a, b, left, right):
        offsets = spgemm.product_offsets(left, right, shape)
        multiply = functools.partial(
            spgemm.product_entries,
            a=left,
            b=right,
            offsets=offsets,
            shape=shape,
            capacity=expected.nnz,
        )
        return multiply(a, b), jax.grad(lambda a: multiply(a, b)[1].sum())(a)

    (indices, values), gradient = run(a.data, b.data, left, right)
    assert np.array_equal(indices.T, expected.coords)
    assert_close((values, gradient), (expected.data, b.sum(axis=1)[a.col]))


def corrupted(rng, arrays):
    """One of the int32 arrays, with a few numbers changed slightly or wildly."""
    leaves, tree = jax.tree.flatten(arrays)
    which = rng.integers(len(leaves))
    leaves[which] = spoilt = np.array(leaves[which])
    at = rng.integers(0, len(spoilt), rng.integers(1, 3))
    spoilt[at] = rng.choice([spoilt[at[0]] + 1, spoilt[at[0]] - 1, -1, 0, 2**31 - 1, -(2**31)])
    return tree.unflatten(leaves)


def refusals(rng, run, *arrays):
    """How often, in 300 runs on corrupted arrays, a kernel said so. The rest just return."""
    refused = 0
    for _ in range(300):
        try:
            jax.block_until_ready(run(*corrupted(rng, arrays)))
        except Exception as error:
            assert "is corrupt" in str(error)
            refused += 1
    return refused


def test_a_corrupt_analysis_stays_in_bounds(rng, implementation):
    a = tensor(grid_laplacian(14, np.float32))
    structure = jsparse.analyze_cholesky(a)._structure

    @jax.jit
    def run(places, panels):
        def factorize(entries):
            return cholesky.factorize(entries, places, panels, 196, structure.size)[0]

        factor, tangent = jax.jvp(factorize, (a.values,), (a.values,))
        x = cholesky.solve_factored(factor, panels, jnp.ones((196, 2)))
        return x, jax.vjp(factorize, a.values)[1](tangent)

    assert 0 < refusals(rng, run, structure.places, structure.panels) < 300


def test_corrupt_compressed_rows_stay_in_bounds(rng, implementation):
    a = tensor(grid_laplacian(4, np.float32))
    plan = jsparse.plan_matmul(a, a)

    @jax.jit
    def run(patterns):
        left, right, shape = patterns.a, patterns.b, (16, 16, 16)
        planned = functools.partial(spgemm.planned_product, patterns=patterns, shape=shape)
        values, pull_back = jax.vjp(planned, a.values, a.values)
        offsets = patterns.c.by_row.offsets
        return (
            pull_back(values),
            spgemm.product_offsets(left, right, shape),
            spgemm.product_entries(a.values, a.values, left, right, offsets, shape, 100),
        )

    assert 0 < refusals(rng, run, plan._patterns) < 300
