// Turns (row, column) pairs into compressed rows. `kernels/compress` defines the result.
#include <limits>
#include <numeric>

#include "compress/sort_rows.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

template <typename Index>
struct Compression {
  const Index* rows;
  const Index* cols;
  int64_t num_slots, num_rows, num_cols;
  int32_t* offsets;
  Index* sources;
  int32_t* slots;

  bool IsEntry(int64_t slot) const {
    return InRange(rows[slot], num_rows) & InRange(cols[slot], num_cols);
  }

  Range WithoutPaddingAtEnds(Range range) const {
    while (range.size() && !IsEntry(range.begin)) ++range.begin;
    while (range.size() && !IsEntry(range.end - 1)) --range.end;
    return range;
  }

  // Places an entry after one of row `previous`, and starts every row in between.
  void Place(int64_t position, int64_t slot, int64_t row, int64_t& previous) const {
    sources[position] = cols[slot];
    slots[position] = slot;
    while (previous < row) offsets[++previous] = position;
  }

  void Finish(int64_t entries, int64_t last_row) const {
    std::fill(offsets + last_row + 1, offsets + num_rows + 1, entries);
    std::fill(sources + entries, sources + num_slots, -1);
    std::fill(slots + entries, slots + num_slots, -1);
  }
};

// What a chunk of slots holds, padding aside.
struct Survey {
  int64_t entries = 0;
  int64_t first_row = -1;
  int64_t last_row = -1;
  bool sorted = true;

  void Append(const Survey& next) {
    sorted &= next.sorted;
    if (next.entries == 0) return;
    sorted &= last_row <= next.first_row;
    entries += next.entries;
    last_row = next.last_row;
  }
};

// Whether a chunk is in row order and has no padding. It is written so that it vectorises.
template <typename Index>
bool IsPlain(const Compression<Index> job, Range range) {
  const Index last_col = Min<int64_t>(job.num_cols - 1, std::numeric_limits<Index>::max());
  Index faults = !job.IsEntry(range.begin) | !job.IsEntry(range.end - 1);
  for (int64_t slot = range.begin + 1; slot < range.end; ++slot) {
    faults |=
        (job.rows[slot] < job.rows[slot - 1]) | (job.cols[slot] < 0) | (job.cols[slot] > last_col);
  }
  return !faults;
}

template <typename Index>
Survey TakeSurvey(const Compression<Index> job, Range range) {
  range = job.WithoutPaddingAtEnds(range);
  if (range.size() == 0) return {};
  Survey survey{range.size(), job.rows[range.begin], job.rows[range.end - 1]};
  if (IsPlain(job, range)) return survey;
  int64_t previous = survey.first_row;
  for (int64_t slot = range.begin; slot < range.end && survey.sorted; ++slot) {
    const bool is_entry = job.IsEntry(slot);
    const int64_t row = is_entry ? job.rows[slot] : previous;
    survey.sorted = std::exchange(previous, row) <= row;
    survey.entries -= !is_entry;
  }
  return survey;
}

// Places the `count` entries of a chunk in row order, after those that `before` describes.
template <typename Index>
void PlaceSorted(const Compression<Index> job, Range range, const Survey& before, int64_t count) {
  range = job.WithoutPaddingAtEnds(range);
  int64_t position = before.entries, previous = before.last_row;
  if (count < range.size()) {
    for (int64_t slot = range.begin; slot < range.end; ++slot) {
      const bool is_entry = job.IsEntry(slot);  // The next entry overwrites padding.
      job.Place(position, slot, is_entry ? job.rows[slot] : previous, previous);
      position += is_entry;
    }
    return;
  }
  std::copy_n(job.cols + range.begin, count, job.sources + position);
  std::iota(job.slots + position, job.slots + position + count, static_cast<int32_t>(range.begin));
  for (int64_t slot = range.begin; slot < range.end; ++slot) {
    constexpr int64_t kLeap = 8;
    while (slot + kLeap < range.end && job.rows[slot + kLeap] == previous) slot += kLeap;
    while (previous < job.rows[slot]) job.offsets[++previous] = position + slot - range.begin;
  }
}

// Batches and most matrices come in row order. Returns false, having done nothing, for the rest.
template <typename Index>
bool CompressIfSorted(ffi::ThreadPool& pool, const Compression<Index>& shared) {
  constexpr int64_t kSlotsPerOperation = 4;
  const int64_t tasks = shared.num_slots / kSlotsPerOperation / kWorkPerTask;
  const Chunks chunks{shared.num_slots, NumWorkers(pool, tasks)};
  std::vector<Survey> own(chunks.count), before;
  chunks.ForEach(pool, [&](int64_t chunk, Range range) { own[chunk] = TakeSurvey(shared, range); });
  Survey all;
  for (const Survey& survey : own) {
    before.push_back(all);
    all.Append(survey);
  }
  if (!all.sorted) return false;

  chunks.ForEach(pool, [&](int64_t chunk, Range range) {
    PlaceSorted(shared, range, before[chunk], own[chunk].entries);
  });
  shared.Finish(all.entries, all.last_row);
  return true;
}

template <typename Index>
void SortAndCompress(ffi::ThreadPool& pool, Scratch& scratch, const Compression<Index> job) {
  using Key = std::make_unsigned_t<Index>;
  const auto row_of = [job](int64_t slot) -> Key {
    return job.rows[slot] | -static_cast<Key>(!InRange(job.cols[slot], job.num_cols));
  };
  const Shares shares(pool, job.num_slots, job.num_rows, row_of);
  const int64_t entries = SortByRow(pool, scratch, shares, job.num_slots, job.num_rows, row_of,
                                    job.offsets, [job](int64_t position, int64_t slot) {
                                      job.sources[position] = job.cols[slot];
                                      job.slots[position] = slot;
                                    });
  job.Finish(entries, job.num_rows);
}

ffi::Error Compress(ffi::ThreadPool pool, Buffer rows, Buffer cols, Output offsets, Output sources,
                    Output slots, int64_t num_cols) {
  if (!FitInOneItem(Rows(*offsets), Rows(rows))) return TooManyToSort();
  AskForHugePages({*offsets, *sources, *slots});
  return DispatchIndex(rows, [&](auto index) {
    using Index = decltype(index);
    const Compression<Index> job{Data<Index>(rows),
                                 Data<Index>(cols),
                                 Rows(rows),
                                 Rows(*offsets) - 1,
                                 num_cols,
                                 Data<int32_t>(*offsets),
                                 Data<Index>(*sources),
                                 Data<int32_t>(*slots)};
    return WithScratch([&](Scratch& scratch) {
      if (!CompressIfSorted(pool, job)) SortAndCompress(pool, scratch, job);
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_compress, Compress, BindCompress(BindThreadPool()));

}  // namespace jsparse
