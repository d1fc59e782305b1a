// A parallel loop on XLA's thread pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "shared/operands.h"

namespace jsparse {

// Below about this many simple operations, waking another thread costs more than it saves.
constexpr int64_t kWorkPerTask = 1 << 15;

inline auto BindThreadPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

inline int64_t NumWorkers(ffi::ThreadPool& pool, int64_t tasks) {
  return tasks > 1 ? Min(tasks, Max<int64_t>(pool.num_threads(), 1)) : 1;
}

// The tasks of one loop. Each worker starts on a run of its own, and then helps the others. So from
// one loop to the next it meets the same data, which is slow to fetch from another core's cache.
class Tasks {
 public:
  Tasks(int64_t count, int64_t workers) : runs_(workers), unfinished_(count) {
    for (int64_t worker = 0; worker < workers; ++worker) {
      runs_[worker].next = count * worker / workers;
      runs_[worker].end = count * (worker + 1) / workers;
    }
  }

  // Calls `run` only while there are tasks left to claim.
  template <typename Run>
  void Work(int64_t worker, const Run* run) {
    int64_t finished = 0;
    for (size_t i = 0; i < runs_.size(); ++i) {
      Own& own = runs_[(worker + i) % runs_.size()];
      for (int64_t task; own.next < own.end && (task = own.next++) < own.end; ++finished) {
        (*run)(task, worker);
      }
    }
    unfinished_ -= finished;
  }

  void Wait() const {
    while (unfinished_) std::this_thread::yield();
  }

 private:
  struct alignas(64) Own {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Own> runs_;
  std::atomic<int64_t> unfinished_;
};

// Calls `run(task, worker)` for every task, with worker < NumWorkers(pool, count).
//
// The caller works too, and then waits only for tasks that a running helper has claimed. So this
// cannot deadlock even when the caller is the pool's only free thread.
template <typename Run>
void ParallelFor(ffi::ThreadPool& pool, int64_t count, const Run& run) {
  const int64_t workers = NumWorkers(pool, count);
  if (workers == 1) {
    for (int64_t task = 0; task < count; ++task) run(task, 0);
    return;
  }
  // A helper may start after the loop has ended. It then touches nothing but this.
  const auto tasks = std::make_shared<Tasks>(count, workers);
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool.Schedule([tasks, worker, run = &run] { tasks->Work(worker, run); });
  }
  tasks->Work(0, &run);
  tasks->Wait();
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
