// Picks the instruction set at run time.
#include <cstdlib>
#include <string_view>

#include "shared/loops.h"

namespace jsparse {
namespace {

constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};

Isa SupportedIsa() {
#ifdef JSPARSE_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

Isa AllowedIsa() {
  const char* limit = std::getenv("JSPARSE_CPU_ISA");
  for (Isa isa : {Isa::kBaseline, Isa::kAvx2}) {
    if (limit && std::string_view(limit) == kIsaNames[static_cast<int>(isa)]) return isa;
  }
  return Isa::kAvx512;
}

}  // namespace

Isa ChosenIsa() {
  static const Isa isa = Min(SupportedIsa(), AllowedIsa());
  return isa;
}

JSPARSE_EXPORT const char* jsparse_description() {
  return kIsaNames[static_cast<int>(ChosenIsa())];
}

}  // namespace jsparse
