#pragma once

#include "threads.h"

namespace cooperative_groups {

struct grid_group {
  void sync(int line = __builtin_LINE()) const { emulator::WaitForGrid(line); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
