"""The public ops, a folder a family. Each checks its arguments, then composes the kernels."""

from jsparse.ops import operators as _operators  # noqa: F401
from jsparse.ops.embedding.lookups import (
    embedding_lookup,
    embedding_lookup_sparse,
    safe_embedding_lookup_sparse,
)
from jsparse.ops.embedding.scatter import (
    scatter_add,
    scatter_div,
    scatter_max,
    scatter_min,
    scatter_mul,
    scatter_nd_add,
    scatter_nd_max,
    scatter_nd_min,
    scatter_nd_sub,
    scatter_nd_update,
    scatter_sub,
    scatter_update,
)
from jsparse.ops.embedding.segments import (
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sqrt_n,
    segment_sum,
)
from jsparse.ops.embedding.sparse_segments import (
    sparse_segment_mean,
    sparse_segment_sqrt_n,
    sparse_segment_sum,
)
from jsparse.ops.linalg.dense_products import sampled_addmm, sparse_matmul
from jsparse.ops.linalg.matmul import sampled_matmul, sparse_dense_matmul
from jsparse.ops.sampling.losses import compute_accidental_hits, nce_loss, sampled_softmax_loss
from jsparse.ops.sampling.samplers import (
    Candidates,
    fixed_unigram_candidate_sampler,
    learned_unigram_candidate_sampler,
    log_uniform_candidate_sampler,
    uniform_candidate_sampler,
)
from jsparse.ops.sampling.unigrams import Unigrams
from jsparse.ops.tensor import sets
from jsparse.ops.tensor.creation import eye, random
from jsparse.ops.tensor.crosses import cross, cross_hashed
from jsparse.ops.tensor.dense import from_dense, to_dense
from jsparse.ops.tensor.elementwise import add, dense_cwise_add, map_values, maximum, minimum
from jsparse.ops.tensor.features import bincount, merge, to_indicator
from jsparse.ops.tensor.mapping import map_fn
from jsparse.ops.tensor.ordering import coalesce, prepare, reorder, transpose
from jsparse.ops.tensor.reductions import (
    reduce_max,
    reduce_max_sparse,
    reduce_min,
    reduce_sum,
    reduce_sum_sparse,
    softmax,
)
from jsparse.ops.tensor.resizing import with_capacity
from jsparse.ops.tensor.selection import drop_zeros, fill_empty_rows, mask, retain, setdiff1d
from jsparse.ops.tensor.shapes import concat, expand_dims, reset_shape, reshape, squeeze, stack
from jsparse.ops.tensor.slicing import gather, slice, split

__all__ = [
    "Candidates",
    "Unigrams",
    "add",
    "bincount",
    "coalesce",
    "compute_accidental_hits",
    "concat",
    "cross",
    "cross_hashed",
    "dense_cwise_add",
    "drop_zeros",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "expand_dims",
    "eye",
    "fill_empty_rows",
    "fixed_unigram_candidate_sampler",
    "from_dense",
    "gather",
    "learned_unigram_candidate_sampler",
    "log_uniform_candidate_sampler",
    "map_fn",
    "map_values",
    "mask",
    "maximum",
    "merge",
    "minimum",
    "nce_loss",
    "prepare",
    "random",
    "reduce_max",
    "reduce_max_sparse",
    "reduce_min",
    "reduce_sum",
    "reduce_sum_sparse",
    "reorder",
    "reset_shape",
    "reshape",
    "retain",
    "safe_embedding_lookup_sparse",
    "sampled_addmm",
    "sampled_matmul",
    "sampled_softmax_loss",
    "scatter_add",
    "scatter_div",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_nd_add",
    "scatter_nd_max",
    "scatter_nd_min",
    "scatter_nd_sub",
    "scatter_nd_update",
    "scatter_sub",
    "scatter_update",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_sum",
    "setdiff1d",
    "sets",
    "slice",
    "softmax",
    "sparse_dense_matmul",
    "sparse_matmul",
    "sparse_segment_mean",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "split",
    "squeeze",
    "stack",
    "to_dense",
    "to_indicator",
    "transpose",
    "uniform_candidate_sampler",
    "with_capacity",
]
