// The CUDA library's own source, compiled for the CPU, as handlers that XLA's CPU client can call.
#include <map>
#include <mutex>

#define jsparse_compress CompressOnDevice
#define jsparse_group GroupOnDevice
#define jsparse_row_update RowUpdateOnDevice
#define jsparse_sddmm SddmmOnDevice
#define jsparse_spmm SpmmOnDevice
#include "shared/library.cu"
#undef jsparse_compress
#undef jsparse_group
#undef jsparse_row_update
#undef jsparse_sddmm
#undef jsparse_spmm

char jsparse::cuda::shared_memory[emulator::kSharedBytes];

namespace emulator {

char* SharedMemory() { return jsparse::cuda::shared_memory; }

// XLA puts many buffers in one allocation, where AddressSanitizer could not see an overrun.
class DeviceMemory {
 public:
  explicit DeviceMemory(const XLA_FFI_CallFrame& frame) {
    for (int64_t i = 0; i < frame.args.size; ++i) Move(frame.args.args[i], /*is_result=*/false);
    for (int64_t i = 0; i < frame.rets.size; ++i) Move(frame.rets.rets[i], /*is_result=*/true);
  }

  ~DeviceMemory() {
    for (const auto& [buffer, host, is_result] : moved_) {
      if (is_result) memcpy(host, buffer->data, Bytes(buffer));
      buffer->data = host;
    }
    for (const auto& [host, device] : copies_) free(device);
  }

 private:
  struct Moved {
    XLA_FFI_Buffer* buffer;
    void* host;
    bool is_result;
  };

  static size_t Bytes(XLA_FFI_Buffer* buffer) { return jsparse::Buffer(buffer).size_bytes(); }

  void Move(void* untyped, bool is_result) {
    auto* const buffer = static_cast<XLA_FFI_Buffer*>(untyped);
    const size_t bytes = Bytes(buffer);
    if (bytes == 0) return;
    void*& copy = copies_[buffer->data];  // A result that aliases an operand finds its copy.
    if (!copy) {
      copy = malloc(bytes);
      is_result ? memset(copy, kRubbish, bytes) : memcpy(copy, buffer->data, bytes);
    }
    moved_.push_back({buffer, std::exchange(buffer->data, copy), is_result});
  }

  std::vector<Moved> moved_;
  std::map<void*, void*> copies_;
};

XLA_FFI_Error* Call(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler(frame);  // XLA only asks about the handler.
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args*) -> XLA_FFI_Error* { return nullptr; };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  const DeviceMemory memory(*frame);
  return handler(&with_stream);
}

}  // namespace emulator

#define EMULATED_HANDLER(name, handler)                          \
  JSPARSE_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { \
    return emulator::Call(jsparse::cuda::handler, frame);        \
  }

EMULATED_HANDLER(jsparse_compress, CompressOnDevice)
EMULATED_HANDLER(jsparse_group, GroupOnDevice)
EMULATED_HANDLER(jsparse_row_update, RowUpdateOnDevice)
EMULATED_HANDLER(jsparse_sddmm, SddmmOnDevice)
EMULATED_HANDLER(jsparse_spmm, SpmmOnDevice)
