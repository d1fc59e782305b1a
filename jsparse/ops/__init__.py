"""The public ops, one module a family. Each checks its arguments, then composes the kernels."""

from jsparse.ops import operators as _operators  # noqa: F401
from jsparse.ops.capacity import with_capacity
from jsparse.ops.dense import from_dense, to_dense
from jsparse.ops.embedding import (
    embedding_lookup,
    embedding_lookup_sparse,
    safe_embedding_lookup_sparse,
)
from jsparse.ops.matmul import sampled_matmul, sparse_dense_matmul
from jsparse.ops.ordering import coalesce, prepare, reorder, transpose
from jsparse.ops.sampled_losses import compute_accidental_hits, nce_loss, sampled_softmax_loss
from jsparse.ops.sampling import (
    Candidates,
    fixed_unigram_candidate_sampler,
    learned_unigram_candidate_sampler,
    log_uniform_candidate_sampler,
    uniform_candidate_sampler,
)
from jsparse.ops.segments import (
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sqrt_n,
    segment_sum,
)
from jsparse.ops.sparse_segments import (
    sparse_segment_mean,
    sparse_segment_sqrt_n,
    sparse_segment_sum,
)
from jsparse.ops.unigrams import Unigrams

__all__ = [
    "Candidates",
    "Unigrams",
    "coalesce",
    "compute_accidental_hits",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "fixed_unigram_candidate_sampler",
    "from_dense",
    "learned_unigram_candidate_sampler",
    "log_uniform_candidate_sampler",
    "nce_loss",
    "prepare",
    "reorder",
    "safe_embedding_lookup_sparse",
    "sampled_matmul",
    "sampled_softmax_loss",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_sum",
    "sparse_dense_matmul",
    "sparse_segment_mean",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "to_dense",
    "transpose",
    "uniform_candidate_sampler",
    "with_capacity",
]
