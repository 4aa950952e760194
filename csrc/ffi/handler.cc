// The one place that knows XLA's types: it runs a custom call's program once for each piece.
//
// The last result is [pieces, bytes] of scratch. Every other buffer is split evenly among the
// pieces.
#include <mutex>
#include <set>

#include "ffi/program.h"
#include "xla/ffi/api/ffi.h"

namespace fb {
namespace {

namespace ffi = xla::ffi;

// XLA initializes a call before each of its runs, but kernels stay loaded.
bool IsFirstOnDevice(std::string_view program) {
  static std::mutex mutex;
  static std::set<std::pair<int, size_t>> seen;
  int device;
  Check(cudaGetDevice(&device), "cudaGetDevice");
  const std::pair key{device, std::hash<std::string_view>()(program)};
  const std::scoped_lock lock(mutex);
  return seen.insert(key).second;
}

template <Context::Mode kMode>
ffi::Error Run(cudaStream_t stream, std::string_view program, ffi::RemainingArgs operands,
               ffi::RemainingRets results) try {
  if (kMode == Context::Mode::kLoad && !IsFirstOnDevice(program)) return ffi::Error::Success();
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  const Gpu gpu = Gpu::Current();
  const int64_t pieces = buffers.back().dimensions()[0];
  for (int64_t piece = 0; piece < pieces; ++piece) {
    std::vector<char*> memory;
    for (const ffi::AnyBuffer& x : buffers) {
      memory.push_back(static_cast<char*>(x.untyped_data()) + x.size_bytes() / pieces * piece);
    }
    RunProgram(program, memory, kMode, gpu, stream);
  }
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_fused_bert: ") + error.what());
}

template <ffi::ExecutionStage kStage, Context::Mode kMode>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind<kStage>()
                             .template Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .template Attr<std::string_view>("program")
                             .RemainingArgs()
                             .RemainingRets()
                             .To(Run<kMode>, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

}  // namespace

// Loading a kernel may wait for the whole device. In the middle of a program, that can deadlock
// with a collective which waits for another device.
void* InitializeHandler() {
  return reinterpret_cast<void*>(Handle<ffi::ExecutionStage::kInitialize, Context::Mode::kLoad>);
}

void* ExecuteHandler() {
  return reinterpret_cast<void*>(Handle<ffi::ExecutionStage::kExecute, Context::Mode::kRun>);
}

}  // namespace fb
