// Fingerprints many strings in one call. `kernels/fingerprint` defines the result.
#include "fingerprint/fingerprint64.h"
#include "shared/numbers.h"

namespace jsparse::fingerprint {

// Python's PyUnicode_AsUTF8AndSize and PyBytes_AsStringAndSize. They come as arguments so that
// this library links to no version of Python.
using ReadText = const char* (*)(void* object, ptrdiff_t* size);
using ReadBytes = int (*)(void* object, char** string, ptrdiff_t* size);

// String i is `bytes[offsets[i]:offsets[i + 1]]`, as in Arrow.
JSPARSE_EXPORT bool jsparse_fingerprint_packed(const char* bytes, const int64_t* offsets,
                                               int64_t count, uint64_t* hashes) {
  for (int64_t i = 0; i < count; ++i) {
    hashes[i] = Fingerprint64(bytes + offsets[i], offsets[i + 1] - offsets[i]);
  }
  return true;
}

// These two stop at an object of another type, for which Python has then set an exception.
JSPARSE_EXPORT bool jsparse_fingerprint_text(ReadText read, void* const* objects, int64_t count,
                                             uint64_t* hashes) {
  for (int64_t i = 0; i < count; ++i) {
    ptrdiff_t size;
    const char* string = read(objects[i], &size);
    if (!string) return false;
    hashes[i] = Fingerprint64(string, size);
  }
  return true;
}

JSPARSE_EXPORT bool jsparse_fingerprint_bytes(ReadBytes read, void* const* objects, int64_t count,
                                              uint64_t* hashes) {
  for (int64_t i = 0; i < count; ++i) {
    char* string;
    ptrdiff_t size;
    if (read(objects[i], &string, &size) != 0) return false;
    hashes[i] = Fingerprint64(string, size);
  }
  return true;
}

}  // namespace jsparse::fingerprint
