"""The matrices of order 64 or more go through Lanczos, and the others through dense LAPACK."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.test_util import check_grads

import jsparse

from helpers import assert_close, dense_of, random_values
from matrices import densify, derivatives, grid_laplacian, positive_definite, scrambled

SIDE, ORDER, K, CAPACITY = 9, 81, 6, 1000


def tensor(dense):
    """All of one capacity, so that they share compilations."""
    indices, values = np.full((CAPACITY, 2), -1, np.int32), np.full(CAPACITY, np.nan, dense.dtype)
    count = np.count_nonzero(dense)
    indices[:count], values[:count] = np.argwhere(dense), dense[dense != 0]
    return jsparse.SparseTensor(indices, values, dense.shape)


def indefinite(rng, order=ORDER, dtype=np.float64):
    matrix = positive_definite(rng, order, 4 / order, dtype)
    return matrix - np.diag(matrix.diagonal() - rng.standard_normal(order)).astype(dtype)


def graph_laplacian(dense):
    return scipy.sparse.csgraph.laplacian(abs(dense - np.diag(dense.diagonal())))


def wanted(spectrum, k, which="LM", sigma=None):
    own = spectrum if sigma is None else 1 / (spectrum - sigma + 1e-300)
    if which == "BE":
        return np.sort(np.roll(spectrum[np.argsort(own)], k - k // 2)[:k])
    score = {"LM": -abs(own), "SM": abs(own), "LA": -own, "SA": own}[which]
    return np.sort(spectrum[np.argsort(score)[:k]])


def assert_eigenpairs(pairs, dense, mass=None, tolerance=1e-11, **choice):
    values, vectors = map(np.asarray, pairs)
    spectrum = scipy.linalg.eigvalsh(dense, mass)
    weighted, scale = vectors if mass is None else mass @ vectors, abs(spectrum).max() or 1
    assert_close(values / scale, wanted(spectrum, len(values), **choice) / scale, tolerance)
    assert_close(dense @ vectors / scale, weighted * values / scale, tolerance)
    assert_close(vectors.conj().T @ weighted, np.eye(len(values)), tolerance)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("sigma", [None, 0.3])
@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
def test_which_means_what_it_does_in_scipy(rng, x64, which, sigma):
    dense = indefinite(rng, 20)
    expected = scipy.sparse.linalg.eigsh(dense, 3, sigma=sigma, which=which)[0]
    pairs = jsparse.eigsh(tensor(dense), 3, sigma=sigma, which=which)
    assert_close(pairs[0], np.sort(expected), 1e-10)
    assert_eigenpairs(pairs, dense, which=which, sigma=sigma)


def awkward_matrices(rng):
    grid, block = grid_laplacian(SIDE).toarray(), indefinite(rng, SIDE)
    one = np.zeros((ORDER, ORDER))
    one[3, 3] = 2
    yield from (indefinite(rng), grid, 1e-150 * grid, -1e150 * grid, np.eye(ORDER), one, 0 * one)
    yield np.kron(np.eye(SIDE), block)  # Each eigenvalue nine times, which is more than a block.
    yield scipy.linalg.block_diag(np.kron(np.eye(5), 3 * block), indefinite(rng, 36))
    yield graph_laplacian(np.kron(np.eye(3), grid[:27, :27]))


@pytest.mark.parametrize("which", ["LM", pytest.param("BE", marks=pytest.mark.slow)])
def test_the_ends_of_awkward_spectra(rng, x64, which):
    for dense in awkward_matrices(rng):
        assert_eigenpairs(jsparse.eigsh(tensor(dense), K, which=which), dense, which=which)


def test_shifts_below_above_inside_and_on_the_spectrum(rng):
    grid = grid_laplacian(SIDE, np.float32).toarray()
    a = scrambled(rng, grid)
    near = jax.jit(lambda values, sigma: jsparse.eigsh(a.with_values(values), K, sigma=sigma))
    for sigma in (0.0, 9.0, 2.5, 4.0):  # The last is an eigenvalue nine times.
        assert_eigenpairs(near(a.values, sigma), np.float64(grid), None, 1e-5, sigma=sigma)
    rows, cols = np.asarray(a.indices).T
    degrees = graph_laplacian(grid).diagonal()[rows.clip(0, ORDER - 1)]
    free = a.with_values(np.where(rows == cols, a.values * degrees / 4, a.values))
    for sigma in (0.0, -1e-8, 1e-6):
        assert_eigenpairs(near(free.values, sigma), dense_of(free), None, 1e-5, sigma=sigma)


@pytest.mark.slow
def test_traced_indices_are_factored_by_lu_or_by_their_analysis(rng, x64, implementation):
    near = jax.jit(
        lambda a, sigma=0.0, analysis=None: jsparse.eigsh(a, K, sigma=sigma, analysis=analysis)
    )
    for dense in awkward_matrices(rng):
        assert_eigenpairs(near(tensor(dense), 0.0), dense, sigma=0)
    # Next to an eigenvalue that is repeated, the errors of solves are as large as the solutions.
    grid = grid_laplacian(SIDE).toarray()
    for sigma in 4 + np.array([1e-15, -1e-14, 1e-12, 1e-9]):
        assert_eigenpairs(near(tensor(grid), float(sigma)), grid, sigma=sigma)
    analysis = jsparse.analyze_cholesky(tensor(grid))
    assert_eigenpairs(near(tensor(grid), analysis=analysis), grid, sigma=0)
    with pytest.raises(Exception, match="does not have the entries that `analysis` was made for"):
        jax.block_until_ready(near(tensor(indefinite(rng)), analysis=analysis))


@pytest.mark.slow
@pytest.mark.parametrize(("order", "sigma"), [(12, None), (ORDER, 0.1)])
def test_a_complex_pencil_and_its_derivatives_match_dense_jax(rng, x64, order, sigma):
    dense = indefinite(rng, order, np.complex128)
    mass = positive_definite(rng, order, 0.03, np.complex128)
    a, m = scrambled(rng, dense), scrambled(rng, mass)
    spectrum = scipy.linalg.eigvalsh(dense, mass)
    picked = np.searchsorted(spectrum, wanted(spectrum, 3, sigma=sigma))

    def summary(values, vectors):
        return jnp.append(values.astype(vectors.dtype), vectors * vectors[:1].conj())

    def ours(of_a, of_m):
        return summary(*jsparse.eigsh(a.with_values(of_a), 3, m.with_values(of_m), sigma=sigma))

    def theirs(of_a, of_m):
        undo = jnp.linalg.inv(jnp.linalg.cholesky(densify(m.with_values(of_m)))).conj().T
        values, vectors = jnp.linalg.eigh(undo.conj().T @ densify(a.with_values(of_a)) @ undo)
        return summary(values[picked], undo @ vectors[:, picked])

    assert_close(*(derivatives(f, a.values, m.values) for f in (ours, theirs)), 1e-7)


@pytest.mark.slow
def test_a_pencil_without_a_shift(rng, x64):
    dense, mass = indefinite(rng), positive_definite(rng, ORDER, 0.03)
    pairs = jsparse.eigsh(scrambled(rng, dense), 2, scrambled(rng, mass), which="SA")
    assert_eigenpairs(pairs, dense, mass, which="SA")


@pytest.mark.slow
@pytest.mark.promotes
def test_values_and_vectors_pass_check_grads(rng, x64):
    a = jsparse.SparseTensor.from_scipy(scipy.sparse.coo_array(positive_definite(rng, 64, 0.05)))
    pairs = jax.jit(lambda values: jsparse.eigsh(a.with_values(values), 2, sigma=0))
    check_grads(pairs, (a.values,), order=1, eps=1e-6)


@pytest.mark.slow
def test_repeated_eigenvalues_have_derivatives_together_but_not_apart(rng, x64):
    a = scrambled(rng, grid_laplacian(8).toarray())  # Its second and third are equal.
    weights, step = random_values(rng, (64, 64), np.float64), 1e-5
    direction = random_values(rng, a.capacity, np.float64)

    def loss(values, k=3):
        w, v = jsparse.eigsh(a.with_values(values), k, which="SA")
        return w.sum() + (v * (weights @ v)).sum()

    def dense_loss(distance):
        dense = dense_of(a.with_values(a.values + distance * direction))
        w, v = np.linalg.eigh((dense + dense.T) / 2)
        return w[:3].sum() + (v[:, :3] * (weights @ v[:, :3])).sum()

    both = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,)))(a.values)
    behind, here, ahead = map(dense_loss, (-step, 0, step))
    assert_close(both[0] @ direction, (ahead - behind) / (2 * step), 1e-6)
    assert_close(both[1] @ direction, (ahead - 2 * here + behind) / step**2, 1e-3)
    with pytest.raises(Exception, match="derivative of eigenvector 1 did not converge"):
        jax.block_until_ready(jax.grad(loss)(a.values, 2))


@pytest.mark.slow
def test_the_null_space_of_a_laplacian_has_a_derivative_at_a_shift_of_zero(rng, x64):
    parts = [graph_laplacian(positive_definite(rng, size, 9 / size)) for size in (2, 9, 30, 40)]
    dense, weights = scipy.linalg.block_diag(*parts), indefinite(rng)
    a, inverse = scrambled(rng, dense), np.linalg.pinv(dense, 1e-10)

    def loss(values):
        v = jsparse.eigsh(a.with_values(values), 4, sigma=0)[1]
        return (v * (weights @ v)).sum()

    half = -inverse @ weights @ (np.eye(ORDER) - inverse @ dense)
    kept = np.asarray(a.entry_mask())
    expected = (half + half.T)[tuple(np.asarray(a.indices)[kept].T)]
    assert_close(np.asarray(jax.grad(loss)(a.values))[kept], expected, 1e-9)


def test_the_gradient_of_the_values_adds_no_loop():
    a = jsparse.SparseTensor.from_scipy(grid_laplacian(SIDE, np.float32))

    def total(values):
        return jsparse.eigsh(a.with_values(values), K)[0].sum()

    plain, gradient = (jax.jit(f).lower(a.values).as_text() for f in (total, jax.grad(total)))
    assert gradient.count("stablehlo.while") == plain.count("stablehlo.while") > 0


def test_vmap_spoils_only_the_example_that_fails(rng):
    dense = np.stack([np.diag(np.arange(ORDER) ** 4), grid_laplacian(SIDE).toarray()])
    batch = jax.tree.map(lambda *x: np.stack(x), *map(tensor, np.float32(dense)))
    top = functools.partial(jsparse.eigsh, k=1, which="LA", ncv=16, maxiter=1, tol=1e-3)
    values, vectors = jax.vmap(functools.partial(top, on_error="nan"))(batch)
    assert_eigenpairs((values[0], vectors[0]), dense[0], None, 1e-3)
    assert np.isnan(values[1]).all() and np.isnan(vectors[1]).all()


@pytest.mark.slow
def test_not_converging_is_an_error():
    a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (500, 500))
    with pytest.raises(ValueError, match=r"did not converge in 2 restarts.*`sigma`"):
        jsparse.eigsh(a, 2, which="SA", maxiter=2, v0=np.ones(500))


@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16])
def test_integers_and_narrow_floats_are_widened_and_all_pairs_may_be_asked_for(dtype):
    w = jsparse.eigsh(jsparse.diags(jnp.array([3, -5], dtype)), 2, return_eigenvectors=False)
    assert (w.tolist(), w.dtype) == ([-5, 3], np.float32 if dtype == np.int8 else dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a": np.tri(4)}, "`a` is not Hermitian: row"),
        ({"a": np.diag([1, 1, np.nan, 1])}, "`a` holds a NaN or an infinity in row or column 2"),
        ({"M": np.diag([1, 1, -1, 1])}, "`M` must be positive definite"),
        ({"M": np.eye(3)}, r"`M` has shape \(3, 3\)"),
        ({"a": np.ones((4, 3))}, "must be square"),
        ({"k": 0}, "from 1 to 4"),
        ({"k": 5}, "from 1 to 4"),
        ({"which": "LR"}, "`which` is 'LR'"),
        ({"sigma": 1j}, "must be real"),
        ({"v0": np.ones(3)}, "`v0` has shape"),
        ({"tol": -1}, "`tol` is -1"),
        ({"analysis": "amd"}, "nothing is factored"),
    ],
)
def test_bad_arguments(options, message):
    options = {"a": np.eye(4), "k": 2} | options
    matrices = {x: tensor(np.float32(options[x])) for x in ("a", "M") if x in options}
    with pytest.raises((TypeError, ValueError), match=message):
        jsparse.eigsh(**options | matrices)
