import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.experimental.sparse import BCOO, BCSR

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of, messy_tensor


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "lil", "dia"])
def test_scipy_both_ways(kind, rng):
    a = messy_tensor(rng, (4, 6))
    assert_close(a.to_scipy().toarray(), dense_of(a))
    assert_close(SparseTensor.from_scipy(scipy.sparse.coo_array(dense_of(a)).asformat(kind)), a)


@pytest.mark.sweep(3)
@pytest.mark.promotes
@pytest.mark.parametrize("layout", [{}, {"n_batch": 1}, {"n_dense": 1}, {"nse": 30}])
def test_bcoo_both_ways(layout, rng):
    a = messy_tensor(rng, (2, 3, 4))
    assert_close(a.to_bcoo().todense(), dense_of(a))
    assert_close(SparseTensor.from_bcoo(BCOO.fromdense(jnp.asarray(dense_of(a)), **layout)), a)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 3, 4), (3, 0)])
def test_dense_both_ways(shape, rng):
    a = messy_tensor(rng, shape)
    dense = jsparse.to_dense(a)
    assert_close(dense, dense_of(a))
    assert jsparse.from_dense(dense).indices.tolist() == np.argwhere(dense).tolist()
    assert_close(jax.jit(jsparse.from_dense)(dense), dense)


def test_overflow_names_the_capacity_needed():
    def convert(dense, on_error="raise"):
        return jsparse.from_dense(dense, capacity=1, on_error=on_error)

    dense = jnp.array([0.0, 5.0, 0.0, 7.0])
    with pytest.raises(ValueError, match="capacity=2"):
        convert(dense)
    compiled = jax.jit(convert, static_argnums=1)
    with pytest.raises(Exception, match="capacity=2"):
        jax.block_until_ready(compiled(dense, "raise"))
    assert compiled(dense.at[1].set(0), "raise").values.tolist() == [7]
    assert np.isnan(compiled(dense, "nan").values).all()
    assert compiled(dense, "drop").values.tolist() == [5]


def test_padding_has_no_tangent():
    def f(x):
        return jsparse.from_dense(x, capacity=3).values.sum() ** 2

    x = jnp.array([2.0, 0.0])
    assert jax.jit(jax.grad(f))(x).tolist() == [4, 0]
    assert jax.jit(jax.hessian(f))(x).tolist() == [[2, 0], [0, 0]]


def test_a_tensor_can_be_a_carry(rng):
    a = messy_tensor(rng, (3, 4))

    def double(tensor, _):
        return jsparse.coalesce(tensor.with_values(2 * tensor.values)), None

    assert_close(lax.scan(double, a, length=3)[0], 8 * dense_of(a))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0, 3]], [1.0], (2, 3)), ValueError, "holds 3 on axis 1"),
        (([[2**32]], [1.0], (2**33,)), ValueError, "does not fit in int32"),
        (([[0.5]], [1.0], (2,)), TypeError, "must hold integers"),
        (([0, 1], [1.0, 2.0], (2,)), ValueError, r"needs \[capacity, 1\]"),
        (([[0]], [1.0, 2.0], (2,)), ValueError, "one value for each row"),
        (([[0]], [1.0], (-2,)), ValueError, "negative"),
    ],
)
def test_bad_host_data(arguments, error, message):
    with pytest.raises(error, match=message):
        SparseTensor(*arguments)


def test_too_large_coordinate_in_a_jax_array_is_padding():
    assert SparseTensor(jnp.array([[0, 3], [1, 2]]), [1.0, 2.0], (2, 3)).count_entries() == 1


def test_lists_that_do_not_fit():
    with pytest.raises(ValueError, match="capacity=3 or more"):
        SparseTensor.from_lists([[1, 2], [3]], capacity=2)


def test_a_pattern_from_the_host_stays_concrete_under_jit():
    def first_row(values):
        return values * int(jsparse.SparseTensor([[2, 0]], values, (3, 1)).indices.tolist()[0][0])

    assert jax.jit(first_row)(np.ones(1, np.float32)).tolist() == [2]


@pytest.mark.promotes
def test_operators_and_converters_take_other_sparse_types():
    dense = np.float32([[1, 0, 2], [0, 0, -3], [4, 0, 0]])
    a, compressed = jsparse.from_dense(dense), scipy.sparse.csr_matrix(dense)
    for other in [
        compressed,
        BCOO.from_scipy_sparse(compressed),
        BCSR.from_scipy_sparse(compressed),
    ]:
        assert_close([a @ other, jsparse.from_dense(other)], [dense @ dense, dense])
    assert_close(SparseTensor.from_bcoo(other), dense)
    with pytest.raises(TypeError, match="from_scipy"):
        compressed @ a
