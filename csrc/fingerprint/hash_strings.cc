// Loops that call the FarmHash package on many strings, without a Python call for each.
#include <cstddef>
#include <cstdint>

#include "shared/numbers.h"

namespace jsparse {

using Hash = uint64_t (*)(const char* string, size_t size);
// Python's PyUnicode_AsUTF8AndSize and PyBytes_AsStringAndSize. They come as arguments so that
// this library links to no version of Python.
using ReadText = const char* (*)(void* object, ptrdiff_t* size);
using ReadBytes = int (*)(void* object, char** string, ptrdiff_t* size);

// String i is `bytes[offsets[i]:offsets[i + 1]]`, as in Arrow.
JSPARSE_EXPORT void jsparse_hash_packed(Hash hash, const char* bytes, const int64_t* offsets,
                                        size_t count, uint64_t* hashes) {
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = hash(bytes + offsets[i], offsets[i + 1] - offsets[i]);
  }
}

// These two stop at an object of another type, for which Python has then set an exception.
JSPARSE_EXPORT void jsparse_hash_text(Hash hash, ReadText read, void* const* objects, size_t count,
                                      uint64_t* hashes) {
  for (size_t i = 0; i < count; ++i) {
    ptrdiff_t size;
    const char* string = read(objects[i], &size);
    if (!string) return;
    hashes[i] = hash(string, size);
  }
}

JSPARSE_EXPORT void jsparse_hash_bytes(Hash hash, ReadBytes read, void* const* objects,
                                       size_t count, uint64_t* hashes) {
  for (size_t i = 0; i < count; ++i) {
    char* string;
    ptrdiff_t size;
    if (read(objects[i], &string, &size) != 0) return;
    hashes[i] = hash(string, size);
  }
}

}  // namespace jsparse
