// Tells `kernels/shared/versions.py` whose headers the CPU's and CUDA's libraries were built with.
#include "shared/numbers.h"

JSPARSE_EXPORT const char* jsparse_jaxlib_version() { return JSPARSE_JAXLIB_VERSION; }
