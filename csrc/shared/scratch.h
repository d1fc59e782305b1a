// A kernel's working memory on the CPU. It is kept between calls, since the page faults of fresh
// memory can cost more than the work that is done in it.
#pragma once

#include <new>
#include <vector>

#include "shared/operands.h"

namespace jsparse {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch();

  // Room for `count` values, which holds anything. Only the kernel's own thread may ask for it.
  template <typename T>
  T* Take(int64_t count) {
    return static_cast<T*>(TakeBytes(count * sizeof(T)));
  }

  struct Block {
    void* data;
    size_t bytes;
  };

 private:
  void* TakeBytes(size_t bytes);

  std::vector<Block> taken_;
};

// Calls `run` with a Scratch. XLA cannot pass an exception on, so a lack of memory is an error.
template <typename Run>
ffi::Error WithScratch(Run&& run) {
  try {
    Scratch scratch;
    return run(scratch);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jsparse: out of working memory"};
  }
}

}  // namespace jsparse
