// Runs a grid of GPU threads on one CPU thread, each with a stack of its own.
//
// A lane runs alone until it has to wait for its warp, and a warp until it has to wait for its
// block, and a block until it has to wait for the grid. A GPU may choose that order too, and it is
// the one in which a missing barrier shows.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kWarp = 32, kMostThreads = 1024, kMostBlocks = 2;
constexpr size_t kSharedBytes = 48 * 1024, kStackBytes = 32 * 1024;
// Fills memory that nothing has written yet. It is huge as an integer and as a float.
constexpr int kRubbish = 0x7f;

char* SharedMemory();

struct Thread {
  enum class State { kAtWarpBarrier, kAtBlockBarrier, kAtGridBarrier, kFinished } state;
  int line;
  int exchanges;
  ucontext_t context;
  alignas(16) char stack[kStackBytes];
};

struct Block {
  Thread threads[kMostThreads];
  char shared[kSharedBytes];  // Its shared memory, while another block runs.
};

inline Block blocks[kMostBlocks];
inline Thread* threads;  // Those of the block that is running.
inline bool is_cooperative;
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void Require(bool condition, const char* problem, int line) {
  if (condition) return;
  fprintf(stderr, "At line %d of a kernel: %s\n", line, problem);
  abort();
}

inline void Stop(Thread::State state, int line) {
  Thread& self = threads[threadIdx.x];
  self.state = state;
  self.line = line;
  swapcontext(&self.context, &scheduler);
}

inline void WaitForBlock(int line) { Stop(Thread::State::kAtBlockBarrier, line); }

inline void WaitForGrid(int line) {
  Require(is_cooperative, "only a cooperative launch can wait for its grid", line);
  Stop(Thread::State::kAtGridBarrier, line);
}

// Waits for the warp, and returns the values of all its lanes.
inline const uint64_t* Exchange(unsigned mask, uint64_t value, int line) {
  // Two sets, since the first lane reaches its next exchange before the last has left this one.
  static uint64_t values[2][kWarp];
  Require(mask == ~0u, "only whole warps are emulated", line);
  uint64_t* const set = values[threads[threadIdx.x].exchanges++ % 2];
  set[threadIdx.x % kWarp] = value;
  Stop(Thread::State::kAtWarpBarrier, line);
  return set;
}

inline void RequireTogether(const Thread* first, int count) {
  for (const Thread* other = first; other < first + count; ++other) {
    Require(other->state == first->state && other->line == first->line,
            "threads that must wait together went different ways",
            std::max(first->line, other->line));
  }
}

inline void RunWarp(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + kWarp; ++threadIdx.x) {
      swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    RequireTogether(threads + first, kWarp);
  } while (threads[first].state == Thread::State::kAtWarpBarrier);
}

inline void StartBlock(Block& block) {
  std::fill_n(block.shared, kSharedBytes, kRubbish);
  for (Thread* thread = block.threads; thread < block.threads + blockDim.x; ++thread) {
    thread->exchanges = 0;
    getcontext(&thread->context);
    thread->context.uc_stack = {thread->stack, 0, kStackBytes};
    const auto run = [] {
      body();
      Stop(Thread::State::kFinished, 0);
    };
    makecontext(&thread->context, +run, 0);
  }
}

// Runs a block until it ends or waits for the grid.
inline void ResumeBlock(Block& block, size_t shared_bytes) {
  threads = block.threads;
  std::copy_n(block.shared, shared_bytes, SharedMemory());
  do {
    for (unsigned first = 0; first < blockDim.x; first += kWarp) RunWarp(first);
    RequireTogether(threads, blockDim.x);
  } while (threads[0].state == Thread::State::kAtBlockBarrier);
  std::copy_n(SharedMemory(), shared_bytes, block.shared);
}

// Shrinks the grid, so that small inputs make the kernels stride as large ones do on a GPU.
inline void RunGrid(dim3 grid, dim3 block, size_t shared_bytes, std::function<void()> kernel) {
  gridDim = dim3(std::min<unsigned>(grid.x, kMostBlocks), std::min(grid.y, 2u));
  blockDim = block;
  body = kernel;
  ASAN_UNPOISON_MEMORY_REGION(SharedMemory(), kSharedBytes);
  ASAN_POISON_MEMORY_REGION(SharedMemory() + shared_bytes, kSharedBytes - shared_bytes);
  for (blockIdx.y = gridDim.y; blockIdx.y-- > 0;) {
    std::for_each_n(blocks, gridDim.x, StartBlock);
    do {
      for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
        ResumeBlock(blocks[blockIdx.x], shared_bytes);
        Require(threads[0].state == blocks[gridDim.x - 1].threads[0].state,
                "blocks that must wait together went different ways", threads[0].line);
      }
    } while (threads[0].state != Thread::State::kFinished);
  }
}

}  // namespace emulator
