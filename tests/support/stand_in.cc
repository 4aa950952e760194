// A CPU handler for any of our custom calls, so that XLA's partitioner can be tested with no GPU.
// It describes the call in JSON and hands it to Python, which reads and writes the buffers.

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// Returns whether it succeeded.
using Callback = bool (*)(const char* call);

// Its address, its bytes and its first size.
void Describe(std::ostream& json, const ffi::AnyBuffer& buffer) {
  json << "[" << reinterpret_cast<std::uintptr_t>(buffer.untyped_data()) << ","
       << buffer.size_bytes() << "," << (buffer.dimensions().size() ? buffer.dimensions()[0] : 1)
       << "]";
}

std::string Describe(std::string_view program, ffi::RemainingArgs operands,
                     ffi::RemainingRets results) {
  std::ostringstream json;
  json << "{\"program\":" << std::quoted(program) << ",\"memory\":[";
  for (size_t i = 0; i < operands.size(); ++i) {
    Describe(json, *operands.get<ffi::AnyBuffer>(i));
    json << ",";
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (i > 0) json << ",";
    Describe(json, **results.get<ffi::AnyBuffer>(i));
  }
  json << "]}";
  return json.str();
}

}  // namespace

extern "C" XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame, Callback callback) {
  auto run = [callback](std::string_view program, ffi::RemainingArgs operands,
                        ffi::RemainingRets results) {
    return callback(Describe(program, operands, results).c_str())
               ? ffi::Error::Success()
               : ffi::Error::Internal("the stand-in failed; its traceback is on stderr");
  };
  return ffi::Ffi::Bind()
      .Attr<std::string_view>("program")
      .RemainingArgs()
      .RemainingRets()
      .To(run)
      ->Call(frame);
}
