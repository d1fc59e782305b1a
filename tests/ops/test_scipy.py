"""The methods and builders that SciPy has too, against SciPy."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of, entries_of, messy_tensor
from transforms import check_transforms

pytestmark = pytest.mark.promotes


def draw(rng, shape, entries, dtype=np.float32):
    """A tensor with duplicates, explicit zeros and padding, and SciPy's array of its entries."""
    a = messy_tensor(rng, shape, entries, dtype)
    a = a.with_values(np.where(rng.random(a.capacity) < 0.2, dtype(0), np.asarray(a.values)))
    indices = np.array([at for at, _ in entries_of(a)], int).reshape(-1, len(shape))
    values = np.array([x for _, x in entries_of(a)], dtype)
    return a, scipy.sparse.coo_array((values, tuple(indices.T)), shape)


def assert_same(ours, theirs):
    assert isinstance(ours, SparseTensor) == scipy.sparse.issparse(theirs)
    theirs = theirs.toarray() if scipy.sparse.issparse(theirs) else np.asarray(theirs)
    assert np.asarray(dense_of(ours)).dtype.kind == theirs.dtype.kind
    assert_close(ours, theirs)


# Each is called on a tensor and on SciPy's array alike.
FOR_ANY_SHAPE = {
    "nnz": lambda a: a.nnz,
    "toarray": lambda a: a.toarray(),
    "todense": lambda a: a.todense(),
    "conj": lambda a: a.conj(),
    "real": lambda a: a.real,
    "imag": lambda a: a.imag,
    "transpose": lambda a: a.transpose(),
    "transpose(axes)": lambda a: a.transpose([*range(1, a.ndim), 0]),
    "sum": lambda a: np.sum(a),
    "sum(axis)": lambda a: a.sum(axis=-1),
    "reshape": lambda a: a.reshape(1, np.prod(a.shape), order="F"),
    "square": lambda a: a**2,
    "unequal": lambda a: a != 0,
}
FOR_MATRICES = {
    "diagonal": lambda a: a.diagonal(-1),
    "diagonal(outside)": lambda a: a.diagonal(k=9),
    "trace": lambda a: a.trace(offset=1),
}
FOR_FILLED_AXES = {
    "mean": lambda a: a.mean(),
    "mean(axis)": lambda a: a.mean(axis=-1),
    "max": lambda a: a.max(),
    "min(axis)": lambda a: a.min(axis=-1),
}
FOR_REAL_MATRICES = {
    "sum(dtype)": lambda a: a.sum(0, np.complex64),
    "min": lambda a: a.min(),
    "max(axis)": lambda a: a.max(axis=0),
    "max(explicit)": lambda a: a.max(axis=1, explicit=True),
    "root": lambda a: abs(a) ** 0.5,
    "reshape(-1)": lambda a: a.reshape((-1, 2)),
    "greater": lambda a: a > 0.5,
    "less": lambda a: a <= -0.5,
}


def check_methods(rng, methods, shape, dtype=np.float32):
    for entries in (0, 3, 12, 60):  # The last fills most rows, which so have no implicit zero.
        for name, method in methods.items():
            a, expected = draw(rng, shape, entries, dtype)
            try:
                assert_same(method(a), method(expected))
            except AssertionError as error:
                raise AssertionError(f"{name} differs for {a}") from error


def test_methods_of_real_matrices(rng):
    methods = FOR_ANY_SHAPE | FOR_MATRICES | FOR_FILLED_AXES | FOR_REAL_MATRICES
    check_methods(rng, methods, (4, 3))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_methods_of_other_dtypes(rng, dtype):
    ordered = FOR_FILLED_AXES if dtype == np.int32 else {"mean": FOR_FILLED_AXES["mean"]}
    check_methods(rng, FOR_ANY_SHAPE | ordered, (4, 3), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6,), (2, 3, 2)], ids=str)
def test_methods_of_other_ranks(rng, shape):
    check_methods(rng, FOR_ANY_SHAPE | FOR_FILLED_AXES, shape)


def test_methods_of_empty_shapes(rng):
    check_methods(rng, FOR_ANY_SHAPE | FOR_MATRICES | {"max": lambda a: a.max(1)}, (0, 3))
    for method in (SparseTensor.max, SparseTensor.min, SparseTensor.mean):
        with pytest.raises(ValueError, match=r"\(0, 3\).*no elements"):
            method(jsparse.eye(0, 3), axis=0)


def test_extremes_have_no_zeros_among_their_entries_and_keep_nan():
    a = jsparse.from_dense(np.float32([[-1, 0, 0], [1, 2, np.nan], [-3, -2, -1], [0, 0, 0]]))
    largest = a.max(axis=1)
    assert largest.indices.tolist() == [[1], [2]]
    np.testing.assert_array_equal(largest.values, [np.nan, -1])


def test_a_shape_too_large_for_a_dense_array_is_reduced():
    a = SparseTensor([[5, 5], [7, 9]], [-2.0, -4.0], (10**9, 10**9))
    assert_close((a.max(), a.trace(), a.mean() * 1e18), (0, -2, -6))
    assert entries_of(a.min(axis=0)) == [((5,), -2), ((9,), -4)]


def test_a_negative_power_leaves_implicit_zeros_as_in_scipy():
    a = SparseTensor([[0], [0], [-1]], [1.0, 3.0, 0.0], (2,))
    assert (a**-1).toarray().tolist() == [0.25, 0]


@pytest.mark.parametrize(
    "op", [lambda a: a**0, lambda a: a**0.0, lambda a: 2**a, lambda a: 1 / a, lambda a: a + 1]
)
def test_what_would_be_dense_is_refused_with_the_way_to_do_it(op):
    with pytest.raises((TypeError, ValueError), match=r"dense.*(map_values|dense_cwise_add)"):
        op(jsparse.eye(2))


def test_a_traced_exponent_of_zero_is_refused():
    power = jax.jit(lambda a, exponent: (a**exponent).values)
    assert_close(power(jsparse.eye(1) * 4, 0.5), np.array([2]))
    with pytest.raises(Exception, match="exponent is 0"):
        power(jsparse.eye(1) * 4, 0.0).block_until_ready()


@pytest.mark.slow
def test_methods_under_transforms(rng):
    def function(a):
        return a.max(1).toarray(), a.mean(0), a.trace(), a**3, a.nnz

    check_transforms(function, [(messy_tensor(rng, (2, 3), 8),) for _ in range(2)], rng)


def test_the_zeros_of_a_dense_block_have_a_gradient():
    gradient = jax.grad(lambda x: jsparse.block_diag([x]).values.sum())(jnp.array([0.0, 2.0]))
    assert gradient.tolist() == [1, 1]


SHAPES = [(3, 4), (1, 2), (0, 2), (2, 0)]


@pytest.mark.parametrize("left", SHAPES, ids=str)
def test_kron_and_block_diag(rng, left):
    for right in SHAPES:
        (a, x), (b, y) = draw(rng, left, 9), draw(rng, right, 5, np.int32)
        product = jsparse.kron(a, b)
        assert_same(product, scipy.sparse.kron(x, y, format="coo").astype(np.float32))
        assert (product.capacity, product.dtype) == (x.nnz * y.nnz, np.float32)
        assert_close(jsparse.kron(y.toarray(), x), np.kron(y.toarray(), x.toarray()))
        others = [[[1, 0], [0, 2]], 7, [5, 6]]
        expected = scipy.sparse.block_diag([x, y, *others])
        assert_same(jsparse.block_diag(iter([a, y, *others])), expected)


def test_kron_of_other_ranks(rng):
    a, b = messy_tensor(rng, (3,)), messy_tensor(rng, (2, 1, 2))
    assert_close(jsparse.kron(a, b), np.kron(dense_of(a), dense_of(b)))
    assert_close(jsparse.kron(b, 2.0), 2 * dense_of(b))


def test_coordinates_that_would_overflow_are_refused():
    wide = SparseTensor([[0, 2**30]], [1.0], (1, 2**30 + 1))
    for build in (jsparse.kron, lambda *blocks: jsparse.block_diag(blocks)):
        with pytest.raises(ValueError, match="64-bit"):
            build(wide, wide)


def test_block_array(rng):
    for _ in range(20):
        heights, widths = (rng.integers(0, 4, rng.integers(1, 4)).tolist() for _ in range(2))
        pairs = [
            [draw(rng, (m, n), 4) if rng.random() < 0.7 else (None, None) for n in widths]
            for m in heights
        ]
        ours, theirs = ([[pair[k] for pair in row] for row in pairs] for k in range(2))
        result = jsparse.block_array(ours, dtype=np.complex64)
        expected = scipy.sparse.block_array(theirs, dtype=np.complex64)
        assert_same(result, expected)
        assert result.nnz == expected.nnz


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: jsparse.block_array([a, a]), r"list of rows.*\[\[a, b\]\]"),
        (lambda a: jsparse.block_array([[a, a], [a]]), r"lengths \[2, 1\].*None"),
        (lambda a: jsparse.block_array([[a, a.T]]), r"\(3, 2\) at \(0, 1\).*equally high"),
        (lambda a: jsparse.block_diag([]), "one or more"),
        (lambda a: jsparse.block_diag([a, None]), r"mats\[1\]. is None"),
        (lambda a: jsparse.block_diag([a[None]]), "must be a matrix"),
        (lambda a: a.sum(out=np.zeros(())), "must be None"),
        (lambda a: a.sum(axis=1.0), "`axis` must be an integer"),
        (lambda a: a.trace(0.5), "`offset` must be an integer"),
        (lambda a: jsparse.kron(a, None), "`b` must hold numbers.* is None"),
        (lambda a: jsparse.lstsq(a, np.ones(2), damp=1j), "`damp` has dtype complex"),
        (lambda a: jax.eval_shape(lambda x: x.to_scipy(), a), "`to_scipy` got a traced"),
        (lambda a: a[0].to_bcsr(), "needs a matrix"),
        (lambda a: a.from_csr([1], [0], [0, 1], (2, 3)), r"must be .*\[3\]"),
        (lambda a: a.from_csr([1], [0], [0, 2, 1], (2, 3)), "never fall"),
        (lambda a: a.from_csr([1], [0], [0, 1, 2], (2, 3)), "end at 1"),
        (lambda a: a.from_csr([1], [3], [0, 1, 1], (2, 3)), "holds 3 on axis 1"),
        (lambda a: a.from_torch(np.ones(2)), "from_dense"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jsparse.eye(2, 3))


def test_a_matrix_that_is_built_under_jit_keeps_a_concrete_pattern(rng):
    csr = draw(rng, (3, 3), 6)[1].tocsr()

    def build(data):
        a = SparseTensor.from_csr(data, csr.indices, csr.indptr, csr.shape)
        result = jsparse.block_diag([jsparse.kron(a, np.eye(2)), data[None]])
        assert not isinstance(result.indices, jax.core.Tracer)
        return result

    expected = scipy.sparse.block_diag([scipy.sparse.kron(csr, np.eye(2)), csr.data[None]])
    assert_same(jax.jit(build)(csr.data), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_compressed_arrays(rng, shape):
    a, expected = draw(rng, shape, 9)
    for convert, x in [(a.from_csr, expected.tocsr()), (a.from_csc, expected.tocsc())]:
        spare = np.append(x.data, np.float32(np.nan)), np.append(x.indices, np.int32(99)), x.indptr
        assert_same(convert(*spare, shape), expected)
    csr = a.to_bcsr()
    parts = (np.asarray(x) for x in (csr.data, csr.indices, csr.indptr))
    assert_same(a, scipy.sparse.csr_array(tuple(parts), shape))
    assert_same(SparseTensor.from_bcsr(csr), expected)


def test_compressed_arrays_under_jit(rng):
    a, expected = draw(rng, (3, 4), 9)

    @jax.jit
    def through_bcsr(a):
        csr = a.to_bcsr()
        return csr @ jnp.ones(4), SparseTensor.from_csc(csr.data, csr.indices, csr.indptr, (4, 3))

    assert_close(through_bcsr(a), (expected.sum(axis=1), expected.T.toarray()))


class Dense(np.ndarray):
    """As much of PyTorch's tensors as the conversions use."""

    def numpy(self, force):
        return np.asarray(self)

    def numel(self):
        return self.size

    clone = np.ndarray.copy


class Coo:
    layout = "torch.sparse_coo"

    def __init__(self, indices, values, shape, check_invariants=True):
        self._indices, self._values = (lambda: indices.view(Dense)), (lambda: values.view(Dense))
        self.shape = shape

    def to_sparse_coo(self):
        return self

    detach = to_sparse_coo


def test_pytorch(rng, monkeypatch):
    torch = types.SimpleNamespace(
        sparse_coo_tensor=Coo, from_dlpack=lambda x: np.asarray(x).view(Dense), bfloat16=object
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    a = messy_tensor(rng, (3, 2, 4))
    assert entries_of(SparseTensor.from_torch(a.to_torch())) == entries_of(a)
    with_dense_rows = Coo(np.array([[2, 0]]), np.float32([[1, 2], [3, 4]]), (3, 2))
    assert jsparse.to_dense(with_dense_rows).tolist() == [[3, 4], [0, 0], [1, 2]]
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="pip install torch"):
        a.to_torch()
