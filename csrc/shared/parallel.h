// A parallel loop on XLA's thread pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "shared/operands.h"

namespace jsparse {

// Below about this many simple operations, waking another thread costs more than it saves.
constexpr int64_t kWorkPerTask = 1 << 15;

inline auto BindThreadPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

inline int64_t NumWorkers(ffi::ThreadPool& pool, int64_t tasks) {
  return tasks > 1 ? Min(tasks, Max<int64_t>(pool.num_threads(), 1)) : 1;
}

// Calls `run(task, worker)` for every task, with worker < NumWorkers(pool, tasks).
//
// The caller works too, and then waits only for tasks that a running helper has claimed. So this
// cannot deadlock even when the caller is the pool's only free thread.
template <typename Run>
void ParallelFor(ffi::ThreadPool& pool, int64_t tasks, const Run& run) {
  const int64_t workers = NumWorkers(pool, tasks);
  if (workers == 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
    return;
  }
  struct Progress {
    std::atomic<int64_t> claimed{0};
    std::atomic<int64_t> finished{0};
  };
  // A helper may start after the loop has ended. It then touches nothing but this.
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, tasks, &run](int64_t worker) {
    for (int64_t task; (task = progress->claimed.fetch_add(1)) < tasks;) {
      run(task, worker);
      progress->finished.fetch_add(1, std::memory_order_release);
    }
  };
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool.Schedule([work, worker] { work(worker); });
  }
  work(0);
  while (progress->finished.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
}

// [0, size) in `count` nearly equal parts.
struct Chunks {
  int64_t size;
  int64_t count;

  Range operator[](int64_t chunk) const {
    return {size * chunk / count, size * (chunk + 1) / count};
  }

  // Calls `run(chunk, range)` for every part, in parallel.
  template <typename Run>
  void ForEach(ffi::ThreadPool& pool, const Run& run) const {
    ParallelFor(pool, count, [&](int64_t chunk, int64_t) { run(chunk, (*this)[chunk]); });
  }
};

// One part a thread, for simple passes whose result does not depend on the parts.
inline Chunks ChunkPerWorker(ffi::ThreadPool& pool, int64_t size) {
  return {size, NumWorkers(pool, size / kWorkPerTask)};
}

}  // namespace jsparse
