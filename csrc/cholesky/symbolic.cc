// The host's work on a symmetric pattern, which `kernels/cholesky/elimination.py` calls with arrays
// of its own. Row i has the columns `columns[offsets[i]]` up to `columns[offsets[i + 1]]`.
#define EIGEN_MPL2_ONLY
#include <Eigen/OrderingMethods>
#include <vector>

#include "shared/numbers.h"

// The pattern is a lower triangle with its whole diagonal.
JSPARSE_EXPORT bool jsparse_order_by_amd(int64_t order, const int32_t* offsets,
                                         const int32_t* columns, int32_t* permutation) {
  using Matrix = Eigen::SparseMatrix<float>;
  const std::vector<float> ones(offsets[order], 1);
  const Matrix upper =
      Eigen::Map<const Matrix>(order, order, ones.size(), offsets, columns, ones.data());
  Eigen::AMDOrdering<int32_t>::PermutationType result;
  Eigen::AMDOrdering<int32_t>()(upper.selfadjointView<Eigen::Upper>(), result);
  std::copy_n(result.indices().data(), order, permutation);
  return true;
}

// See `_walk_in_python`. `rows` may be null.
JSPARSE_EXPORT bool jsparse_walk_rows(int64_t order, const int32_t* offsets, const int32_t* columns,
                                      const int32_t* owners, int32_t* parents, int32_t* cursors,
                                      int32_t* rows) {
  std::vector<int32_t> last_rows(order, -1);
  for (int32_t row = 0; row < order; ++row) {
    last_rows[owners[row]] = row;
    for (int64_t k = offsets[row]; k < offsets[row + 1]; ++k) {
      for (int32_t node = owners[columns[k]]; last_rows[node] != row; node = parents[node]) {
        last_rows[node] = row;
        if (parents[node] < 0) parents[node] = owners[row];
        if (rows) rows[cursors[node]] = row;
        ++cursors[node];
      }
    }
  }
  return true;
}
