#include "cholesky/panels.h"

#include <numeric>

namespace jsparse {
namespace {

// Costs are counted in multiplications.
constexpr double kCostOfUpdate = 1000;
constexpr double kLeastCostOfTask = 1e6;
constexpr double kSubtreeTasks = 32;
constexpr int64_t kRowsPerTask = 96;

}  // namespace

std::optional<Panels> Panels::Checked(Buffer starts, Buffer offsets, Buffer rows, int64_t order,
                                      int64_t size) {
  const int64_t count = Count(starts) - 1;
  if (!AreInt32({starts, offsets, rows}) || count < 0 || Count(offsets) != count + 1) return {};
  Panels panels;
  panels.starts_ = Data<int32_t>(starts);
  panels.offsets_ = Data<int32_t>(offsets);
  panels.rows_ = Data<int32_t>(rows);
  const auto ascends = [count](const int32_t* bounds, int64_t last) {
    return bounds[0] == 0 && bounds[count] == last && std::is_sorted(bounds, bounds + count + 1);
  };
  if (!ascends(panels.starts_, order) || !ascends(panels.offsets_, Count(rows))) return {};
  panels.bases_.resize(count);
  int64_t base = 0;
  for (int64_t p = 0; p < count; ++p) {
    panels.bases_[p] = base;
    const Panel panel = panels[p];
    int unordered = panel.width == 0;
    for (int64_t i = 1; i < panel.below; ++i) unordered |= panel.rows[i - 1] >= panel.rows[i];
    if (unordered) return {};
    if (panel.below && panel.rows[0] < panel.first + panel.width) return {};
    if (panel.Row(panel.height() - 1) >= order) return {};
    base += panel.width * panel.height();
  }
  if (base != size) return {};
  return panels;
}

Schedule::Schedule(const Panels& panels) : panels_(panels), owners_(panels.order()) {
  for (int64_t p = 0; p < panels.count(); ++p) {
    std::fill_n(&owners_[panels[p].first], panels[p].width, p);
  }
  GroupPanels(ListUpdates());
}

std::vector<double> Schedule::ListUpdates() {
  std::vector<double> costs(panels_.count());
  std::vector<std::pair<int32_t, Update>> found;
  update_offsets_.assign(panels_.count() + 2, 0);
  for (int32_t p = 0; p < panels_.count(); ++p) {
    const Panel source = panels_[p];
    costs[p] += kCostOfUpdate + 1.0 * source.width * source.width * source.height();
    for (int32_t begin = source.width, end; begin < source.height(); begin = end) {
      const int32_t target = Owner(source.Row(begin));
      end = source.Seek(panels_[target].first + panels_[target].width, begin);
      found.push_back({target, {p, begin, end}});
      costs[target] +=
          kCostOfUpdate + 1.0 * source.width * (end - begin) * (source.height() - begin);
      ++update_offsets_[target + 2];
    }
  }
  std::partial_sum(update_offsets_.begin(), update_offsets_.end(), update_offsets_.begin());
  updates_.resize(found.size());
  for (const auto& [target, update] : found) updates_[update_offsets_[target + 1]++] = update;
  return costs;
}

void Schedule::GroupPanels(std::vector<double> costs) {
  const int64_t count = panels_.count();
  const auto parent_of = [&](int64_t p) {
    return panels_[p].below ? Owner(panels_[p].rows[0]) : count;
  };
  // Each cost becomes that of the panel's whole subtree.
  costs.push_back(0);
  for (int64_t p = 0; p < count; ++p) costs[parent_of(p)] += costs[p];
  const double limit = Max(kLeastCostOfTask, costs[count] / kSubtreeTasks);

  std::vector<int32_t> tasks(count);
  double filled = limit;
  for (int64_t p = count - 1; p >= 0; --p) {
    if (costs[p] > limit) continue;
    if (const int64_t parent = parent_of(p); parent < count && costs[parent] <= limit) {
      tasks[p] = tasks[parent];
      continue;
    }
    if ((filled += costs[p]) > limit) {
      subtrees_.emplace_back();
      filled = costs[p];
    }
    tasks[p] = subtrees_.size() - 1;
  }

  std::vector<size_t> levels(count + 1);
  for (int64_t p = 0; p < count; ++p) {
    if (costs[p] <= limit) {
      subtrees_[tasks[p]].push_back(p);
      continue;
    }
    levels_.resize(Max(levels_.size(), levels[p] + 1));
    levels_[levels[p]].push_back(p);
    levels[parent_of(p)] = Max(levels[parent_of(p)], levels[p] + 1);
  }
}

void Schedule::RunPanel(int64_t panel, int64_t worker, Steps& steps) const {
  steps.Receive(panel, {0, panels_[panel].height()}, worker);
  steps.Finish(panel, worker);
}

void Schedule::RunLevel(ffi::ThreadPool& pool, const Group& level, Steps& steps) const {
  std::vector<std::pair<int32_t, Range>> chunks;
  for (const int32_t panel : level) {
    const int64_t height = panels_[panel].height();
    for (int64_t row = 0; row < height; row += kRowsPerTask) {
      chunks.push_back({panel, {row, Min(row + kRowsPerTask, height)}});
    }
  }
  ParallelFor(pool, chunks.size(), [&](int64_t task, int64_t worker) {
    steps.Receive(chunks[task].first, chunks[task].second, worker);
  });
  ParallelFor(pool, level.size(),
              [&](int64_t task, int64_t worker) { steps.Finish(level[task], worker); });
}

void Schedule::FromLeaves(ffi::ThreadPool& pool, Steps& steps) const {
  ParallelFor(pool, subtrees_.size(), [&](int64_t task, int64_t worker) {
    for (const int32_t panel : subtrees_[task]) RunPanel(panel, worker, steps);
  });
  for (const Group& level : levels_) RunLevel(pool, level, steps);
}

void Schedule::FromRoots(ffi::ThreadPool& pool, Steps& steps) const {
  std::for_each(levels_.rbegin(), levels_.rend(),
                [&](const Group& level) { RunLevel(pool, level, steps); });
  ParallelFor(pool, subtrees_.size(), [&](int64_t task, int64_t worker) {
    std::for_each(subtrees_[task].rbegin(), subtrees_[task].rend(),
                  [&](int32_t panel) { RunPanel(panel, worker, steps); });
  });
}

}  // namespace jsparse
