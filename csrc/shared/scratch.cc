#include "shared/scratch.h"

#include <map>
#include <mutex>

#include "shared/pages.h"

namespace jsparse {
namespace {

#ifdef JSPARSE_SANITIZE
constexpr size_t kMostKeptBytes = 0;  // A block that is larger than asked for would hide overruns.
#else
constexpr size_t kMostKeptBytes = size_t{1} << 30;
#endif
// The system may take back an idle block of this size when it runs short of memory.
constexpr size_t kLargeBytes = 32 << 20;

std::align_val_t AlignmentOf(size_t bytes) {
  return std::align_val_t{bytes >= kHugePage ? kHugePage : 64};
}

void Free(Scratch::Block block) { operator delete(block.data, AlignmentOf(block.bytes)); }

// The blocks that no kernel is using.
class IdleBlocks {
 public:
  // The smallest that is large enough. If none is, the largest gives way to a new one, so there are
  // never more blocks than have been in use at once.
  Scratch::Block Take(size_t bytes) {
    const Scratch::Block nearest = Remove(bytes);
    if (nearest.bytes >= bytes) return nearest;
    Free(nearest);
    void* const data = operator new(bytes, AlignmentOf(bytes));
    Advise(data, bytes, kUseHugePages);
    return {data, bytes};
  }

  void Keep(Scratch::Block block) {
    if (block.bytes >= kLargeBytes) Advise(block.data, block.bytes, kMayTakeBack);
    const std::lock_guard lock(mutex_);
    if (bytes_ + block.bytes > kMostKeptBytes) return Free(block);
    blocks_.emplace(block.bytes, block.data);
    bytes_ += block.bytes;
  }

 private:
  Scratch::Block Remove(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (blocks_.empty()) return {nullptr, 0};
    const auto found = blocks_.lower_bound(bytes);
    const auto node = blocks_.extract(found == blocks_.end() ? std::prev(found) : found);
    bytes_ -= node.key();
    return {node.mapped(), node.key()};
  }

  std::mutex mutex_;
  std::multimap<size_t, void*> blocks_;
  size_t bytes_ = 0;
};

// It is never destroyed, since a kernel may still run while the process exits.
IdleBlocks& Idle() {
  static IdleBlocks* const blocks = new IdleBlocks;
  return *blocks;
}

}  // namespace

void* Scratch::TakeBytes(size_t bytes) {
  if (bytes == 0) return nullptr;
  taken_.reserve(taken_.size() + 1);
  return taken_.emplace_back(Idle().Take(bytes)).data;
}

Scratch::~Scratch() {
  for (const Block block : taken_) Idle().Keep(block);
}

}  // namespace jsparse
