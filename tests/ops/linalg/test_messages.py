"""Products that reduce by mean, maximum or minimum, and products with heads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsparse
from jsparse.kernels.products import heads
from jsparse.kernels.products.spmm import spmm_with_xla
from jsparse.ops.tensor.ordering import pattern_of

from helpers import assert_close, messy_tensor, random_values
from messages import awkward_graph, entries, reduced
from transforms import check_transforms


def product(a, values, x, reduce):
    if values.ndim == 1:
        return jsparse.sparse_dense_matmul(a.with_values(values), x, reduce=reduce)
    return jsparse.sparse_dense_matmul(a, x, head_values=values, reduce=reduce)


def dots(a, q, k):
    return jsparse.sampled_matmul(q, k, a, transpose_b=True, heads=True)


@functools.partial(jax.jit, static_argnums=3)
def with_gradients(a, values, x, reduce, cotangent):
    out, pullback = jax.vjp(lambda values, x: product(a, values, x, reduce), values, x)
    return out, *pullback(cotangent)


def check(rng, a, values, row_shape, reduce, tolerance=1e-4):
    x = rng.integers(-9, 9, (a.shape[1], *row_shape)).astype(values.dtype)
    operands = (a, values, x, reduce, random_values(rng, (a.shape[0], *row_shape), x.dtype))
    assert_close(with_gradients(*operands), reduced(*operands), tolerance)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("reduce", "width"), [("max", 95), ("min", 32), ("mean", 3)])
def test_reductions_equal_numpy(reduce, width, implementation, rng):
    a = awkward_graph(rng)
    for matrix in (a, jsparse.prepare(a)):
        check(rng, matrix, matrix.values, (width,), reduce)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("row_shape", [(8, 8), (3, 37), (11, 5), (2, 1), (1, 6), (5, 2)])
def test_heads_equal_numpy(row_shape, implementation, rng):
    a = jsparse.prepare(awkward_graph(rng)).T
    check(rng, a, a.values[:, None] * random_values(rng, (1, row_shape[0])) / 8, row_shape, "sum")


@pytest.mark.sweep(4)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_heads_take_every_reduction(reduce, implementation, rng):
    a = awkward_graph(rng, slots=50)
    check(rng, a, a.values[:, None] * np.float32([[1, -2, 3]]), (3, 2), reduce)


@pytest.mark.sweep(2)
def test_double_precision_and_wide_indices(implementation, x64, rng):
    a = awkward_graph(rng, slots=60, dtype=np.float64)
    a = jsparse.SparseTensor(a.indices.at[3, 1].set(2**32 + 1), a.values, a.shape)
    check(rng, a, a.values, (45,), "max", 1e-12)
    a = jsparse.prepare(a)
    check(rng, a, a.values[:, None] * np.array([[0.1, 3]]), (2, 11), "sum", 1e-12)


def test_slots_count_alone_and_ties_share(implementation):
    a = jsparse.SparseTensor([[0, 0], [0, 0], [0, 1], [2, 2], [2, 1]], [1.0, 1, 2, 0, 1], (3, 3))
    x = jnp.array([-4.0, -2.0, 7.0])
    out, _, of_x = with_gradients(a, a.values, x, "max", jnp.full(3, 3.0))
    assert_close((out, of_x), (np.array([-4, 0, 0]), np.array([2, 2, 0])))
    assert product(a, a.values, x, "mean").tolist() == [-4, 0, -1]


def test_infinities_stay_and_nan_spreads_only_along_edges(implementation):
    a = jsparse.SparseTensor([[0, 0], [1, 1], [1, 2], [2, 0], [2, 2]], np.ones(5), (3, 4))
    x = jnp.array([-np.inf, np.nan, 1, np.nan])
    out, of_values, of_x = with_gradients(a, a.values, x, "max", jnp.ones(3))
    np.testing.assert_array_equal(out, [-np.inf, np.nan, 1])
    np.testing.assert_array_equal(of_values, [-np.inf, 0, 0, 0, 1])
    np.testing.assert_array_equal(of_x, [1, 0, 1, 0])


@pytest.mark.promotes
def test_dtypes():
    a = jsparse.SparseTensor(np.zeros((1024, 2), int), np.ones(1024, bool), (2, 1))
    for x, reduce, dtype in [
        (jnp.bfloat16([3]), "mean", jnp.bfloat16),
        (jnp.float16([-3]), "max", np.float16),
        (jnp.int8([-127]), "mean", np.float32),
        (jnp.int32([2**24 + 1]), "min", np.int32),
    ]:
        out = jsparse.sparse_dense_matmul(a, x, reduce=reduce)
        assert (out.dtype, out.tolist()) == (dtype, [x.item(), 0])


def test_batches_and_a_sparse_right_operand(rng):
    a, x = messy_tensor(rng, (2, 4, 5)), random_values(rng, (2, 5, 3))
    parts = [a[0], a[1]]
    expected = [reduced(m, m.values, x[i], "max", np.ones((4, 3)))[0] for i, m in enumerate(parts)]
    assert_close(jsparse.sparse_dense_matmul(a, x, reduce="max"), np.stack(expected))
    flipped = jsparse.sparse_dense_matmul(x[0], parts[0], True, True, reduce="max")
    assert_close(flipped, expected[0].T)


@pytest.mark.parametrize(
    ("shape", "slots", "width"), [((3, 2), 0, 2), ((3, 0), 4, 2), ((3, 2), 4, 0)]
)
def test_empty_operands(shape, slots, width, rng):
    a = messy_tensor(rng, shape, 0, padding=slots)
    check(rng, a, a.values, (width,), "max")
    check(rng, a, jnp.ones((slots, 2)), (2, width), "sum")


def test_sampled_heads_give_every_slot_its_products(implementation, rng):
    a = awkward_graph(rng, slots=50)
    q, k = (random_values(rng, (n, 3, 4)) for n in a.shape)
    (slots, rows, cols), expected = entries(a), np.zeros((50, 3))
    expected[slots] = (q[rows] * k[cols]).sum(axis=2)
    assert_close(dots(a, q, k), expected)
    assert_close(jsparse.sampled_matmul(q.T, k.T, a, transpose_a=True, heads=True), expected)


def test_complex_heads_and_adjoints(rng):
    a = messy_tensor(rng, (4, 5), padding=0)
    values, b = (random_values(rng, shape, np.complex64) for shape in [(12, 2), (3, 2, 4)])
    dense = np.zeros((4, 5, 2), np.complex64)
    np.add.at(dense, tuple(np.asarray(a.indices).T), values)
    out = jsparse.sparse_dense_matmul(a, b, True, True, head_values=values)
    assert_close(out, np.einsum("kmh,nhk->mhn", dense, b).conj())


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_vmap_over_heads_is_one_pass(implementation, rng):
    a = jsparse.prepare(jsparse.coalesce(messy_tensor(rng, (4, 5), 30)))
    q, k = (random_values(rng, (n, 3, 2)) for n in a.shape)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=1, out_axes=1)
    def mapped(q, k):
        return jsparse.sampled_matmul(q, k, a, transpose_b=True) @ k

    expected = reduced(a, dots(a, q, k), k, "sum", np.ones_like(q))[0]
    assert_close(mapped(q, k), expected)
    text = mapped.trace(q, k).lower(lowering_platforms=("cpu",)).as_text()
    assert "@jsparse_sddmm_by_head" in text and "@jsparse_spmm_by_head" in text


def test_heads_as_blocks_as_on_a_gpu(rng):
    a, values, x = messy_tensor(rng, (4, 5)), *(random_values(rng, s) for s in [(15, 3), (5, 3, 2)])
    run = functools.partial(heads._plain_spmm, spmm_with_xla, "cuda")
    blocks = jax.jit(functools.partial(heads._heads_as_blocks, run, num_rows=4, num_cols=5))
    expected = reduced(a, values, x, "sum", np.ones((4, 3, 2)))[0]
    assert_close(blocks(values, x, pattern_of(a)), expected)


def layers(a, x):
    largest = jsparse.sparse_dense_matmul(a, x, reduce="max").reshape(4, 2, 1)
    x = x.reshape(5, 2, 1)
    return product(a, dots(a, jnp.sin(largest), x), x, "mean")


def test_transforms(rng):
    examples = [(messy_tensor(rng, (4, 5)), random_values(rng, (5, 2))) for _ in range(2)]
    check_transforms(layers, examples, rng)


@pytest.mark.slow
def test_second_derivatives(implementation, x64, rng):
    a, x = messy_tensor(rng, (4, 5), dtype=np.float64), random_values(rng, (5, 2), np.float64)
    function = jax.jit(lambda values, x: layers(a.with_values(values), x))
    check_grads(function, (jnp.nan_to_num(a.values), x), order=2, eps=1e-6)


def test_a_table_gets_a_sparse_gradient(rng):
    a = jsparse.SparseTensor([[0, 7], [0, 90], [-1, 5]], np.ones(3), (1, 100))
    table = jnp.arange(200.0).reshape(100, 2)
    gradient = jax.jit(jsparse.grad(lambda x: product(a, a.values, x, "max").sum()))(table)
    assert sorted(gradient.indices.tolist()) == [-1, 7, 90]
    assert_close(gradient, 1.0 * (table // 2 == 90).astype(np.float32))


@pytest.mark.parametrize(("reduce", "row_shape"), [("max", (256,)), ("sum", (4, 64))])
def test_no_pass_writes_out_the_messages(reduce, row_shape, implementation):
    slots, typed = 200_000, functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    a = jax.eval_shape(
        lambda: jsparse.SparseTensor(jnp.zeros((slots, 2), np.int32), jnp.zeros(slots), (99, 99))
    )
    values, x = typed((slots, *row_shape[:-1])), typed((99, *row_shape))
    memory = with_gradients.lower(a, values, x, reduce, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < slots * 256 * 4 / 10


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_a_false_prepared_matrix_stays_in_bounds(implementation, rng):
    """AddressSanitizer sees what this cannot."""
    a = jsparse.prepare(awkward_graph(rng))
    false = jax.tree.map(lambda x: rng.integers(-99, 4000, x.shape, np.int32), a._compressed)
    false, x = a._unchecked(a.indices, a.values, a.shape, false), jnp.ones((23, 2, 8))
    results = with_gradients(false, jnp.ones((a.capacity, 2)), x, "sum", x[:19])
    assert [own.shape[0] for own in jax.block_until_ready(results)] == [19, a.capacity, 23]
    with pytest.raises(Exception, match="corrupt"):
        product(false, a.values, x[:, 0], "max").block_until_ready()


def test_errors(rng):
    a, x = messy_tensor(rng, (4, 5)), jnp.ones((5, 2, 3))
    with pytest.raises(ValueError, match=r"`reduce` is 'amax', but must be one of .*'max'"):
        product(a, a.values, x[:, 0], "amax")
    with pytest.raises(TypeError, match="`b` has dtype complex64, which has no order"):
        product(a, a.values, x[:, 0].astype(np.complex64), "min")
    with pytest.raises(ValueError, match=r"must be \[15, heads\] and \[5, heads, n\]"):
        product(a, jnp.ones((15, 3)), x, "sum")
    with pytest.raises(ValueError, match="needs `sp_a` to be a sparse matrix"):
        product(messy_tensor(rng, (2, 4, 5)), jnp.ones((15, 2)), x, "sum")
    with pytest.raises(ValueError, match="pass heads=True"):
        jsparse.sampled_matmul(x[:4], x, a, transpose_b=True)
    with pytest.raises(ValueError, match="pass transpose_b=True"):
        jsparse.sampled_matmul(x[:4], x, a, heads=True)
