// Numbers sampled nodes in the order in which they appear. `kernels/neighbors/number.py` defines
// the result.
#include <algorithm>

#include "shared/prefetch.h"
#include "shared/scalars.h"
#include "shared/scratch.h"

namespace jsparse {
namespace {

// A list of ids, with a hash table that finds the first place of each.
template <typename Id>
class IdList {
 public:
  // It will have up to `most_places`, of which up to `most_ids` hold distinct ids.
  IdList(Scratch& scratch, int64_t most_places, int64_t most_ids)
      : bits_(64 - __builtin_clzll(4 * most_ids + 1)),
        ids_(scratch.Take<Id>(most_places + 1)),
        cells_(scratch.Take<uint32_t>(int64_t{1} << bits_)) {
    std::fill_n(cells_, int64_t{1} << bits_, kEmpty);
  }

  const Id* ids() const { return ids_; }
  int64_t size() const { return size_; }

  // The first place of `id`, which is appended if it is new.
  JSPARSE_INLINE uint32_t Place(Id id) {
    // An empty cell leads to this copy, so that no branch has to guess whether the id is new.
    ids_[size_] = id;
    uint64_t cell = FirstCell(id);
    uint32_t place;
    while (ids_[place = Min(cells_[cell], size_)] != id) {
      cell = (cell + 1) & ((uint64_t{1} << bits_) - 1);
    }
    cells_[cell] = place;
    size_ += place == size_;
    return place;
  }

  void PrefetchCell(Id id) const { PrefetchRow(cells_, FirstCell(id), sizeof(uint32_t)); }

  // Appends a place that `Place` never finds.
  void Skip() { ++size_; }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;

  uint64_t FirstCell(Id id) const {
    return static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15 >> (64 - bits_);
  }

  int bits_;
  Id* ids_;
  uint32_t* cells_;
  uint32_t size_ = 0;
};

template <typename Index>
void NumberNodes(Scratch& scratch, Buffer known, Buffer neighbors, Buffer indices, Buffer added,
                 Buffer count) {
  const Index* const known_ids = Data<Index>(known);
  const Index* const drawn = Data<Index>(neighbors);
  const int64_t num_known = Count(known), rows = Rows(neighbors), fanout = Width(neighbors);
  const auto is_node = [](Index id) { return id >= 0; };
  const int64_t num_drawn = std::count_if(drawn, drawn + rows * fanout, is_node);
  const int64_t most_ids = std::count_if(known_ids, known_ids + num_known, is_node) + num_drawn;

  IdList<Index> list(scratch, num_known + num_drawn, most_ids);
  for (int64_t i = 0; i < num_known; ++i) {
    if (!is_node(known_ids[i]) || list.Place(known_ids[i]) != i) list.Skip();
  }

  int32_t* const coordinates = Data<int32_t>(indices);
  std::fill_n(coordinates, Count(indices), -1);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t slot = row * fanout; slot < (row + 1) * fanout && is_node(drawn[slot]); ++slot) {
      list.PrefetchCell(drawn[Min(slot + 2 * fanout, rows * fanout - 1)]);
      coordinates[2 * slot] = row;
      coordinates[2 * slot + 1] = list.Place(drawn[slot]);
    }
  }

  const int64_t num_added = list.size() - num_known, kept = Min(num_added, Count(added));
  std::fill_n(std::copy_n(list.ids() + num_known, kept, Data<Index>(added)), Count(added) - kept,
              -1);
  *Data<int32_t>(count) = num_added;
}

ffi::Error Number(Buffer known, Buffer neighbors, Output indices, Output added, Output count) {
  return WithScratch([&](Scratch& scratch) {
    return DispatchIndex(neighbors, [&](auto index) {
      NumberNodes<decltype(index)>(scratch, known, neighbors, *indices, *added, *count);
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_number_nodes, Number,
                ffi::Ffi::Bind()
                    .Arg<Buffer>()    // known nodes
                    .Arg<Buffer>()    // neighbours
                    .Ret<Buffer>()    // indices
                    .Ret<Buffer>()    // added nodes
                    .Ret<Buffer>());  // their number

}  // namespace jsparse
