"""Square matrices with awkward slots, and derivatives to compare with dense JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jsparse

from helpers import random_values


def positive_definite(rng, order, density=0.15, dtype=np.float64):
    """A dense Hermitian array, most of it zeros."""
    half = random_values(rng, (order, order), dtype) * (rng.random((order, order)) < density / 2)
    matrix = half + half.conj().T
    return matrix + np.diag(np.abs(matrix).sum(axis=1) + 1).astype(dtype)


def unsymmetric(rng, order, density=0.15, dtype=np.float64):
    """A dense, diagonally dominant array, most of it zeros."""
    matrix = random_values(rng, (order, order), dtype) * (rng.random((order, order)) < density)
    return matrix + np.diag(np.abs(matrix).sum(axis=1) + 1).astype(dtype)


def grid_laplacian(side, dtype=np.float64):
    """With the boundary held at zero."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line), dtype=dtype)


def scrambled(rng, dense):
    """Its entries in any order, three of them split in two, among padding that holds NaN."""
    indices = np.argwhere(dense)
    values = dense[tuple(indices.T)]
    split = rng.permutation(len(values))[:3]
    values[split] /= 2
    padding = np.zeros((2, dense.ndim), int)
    padding[0, -1], padding[1, 0] = -1, dense.shape[0]
    indices = np.concatenate([indices, indices[split], padding])
    values = np.concatenate([values, values[split], np.full(2, np.nan, dense.dtype)])
    order = rng.permutation(len(values))
    return jsparse.SparseTensor(jnp.asarray(indices[order], np.int32), values[order], dense.shape)


def densify(a):
    """By plain JAX, so that it is differentiable."""
    zeros = jnp.zeros(a.shape, a.dtype).at[tuple(a.indices.T)]
    return zeros.add(a.values, mode="drop", wrap_negative_indices=False)


def derivatives(function, *inputs):
    """The value, a tangent, a gradient and a product with a Hessian, along fixed directions."""

    def direction(x):
        angles = jnp.arange(x.size).reshape(x.shape).astype(x.real.dtype)
        return (
            jax.lax.complex(jnp.cos(angles), jnp.sin(3 * angles))
            if jnp.iscomplexobj(x)
            else jnp.cos(angles)
        )

    def loss(inputs):
        result = function(*inputs)
        return (direction(result) * result * (1 + result)).real.sum()

    @jax.jit
    def run(*inputs):
        directions = tuple(map(direction, inputs))
        first = jax.jvp(function, inputs, directions)
        return *first, *jax.jvp(jax.grad(loss), (inputs,), (directions,))

    return run(*inputs)
