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

void Describe(std::ostream& json, const ffi::AnyBuffer& buffer) {
  json << "[" << reinterpret_cast<std::uintptr_t>(buffer.untyped_data()) << ",\""
       << buffer.element_type() << "\"";
  for (int64_t size : buffer.dimensions()) json << "," << size;
  json << "]";
}

// Only the types that the CUDA handlers decode. Any other leaves the JSON malformed.
void Describe(std::ostream& json, const ffi::Dictionary& attributes, std::string_view name) {
  json << std::quoted(name) << ":";
  if (attributes.contains<int64_t>(name)) {
    json << *attributes.get<int64_t>(name);
  } else if (attributes.contains<double>(name)) {
    json << std::scientific << std::setprecision(17) << *attributes.get<double>(name);
  } else if (attributes.contains<std::string_view>(name)) {
    json << std::quoted(*attributes.get<std::string_view>(name));
  }
}

std::string Describe(ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
  std::ostringstream json;
  json << "{";
  for (std::string_view name : attributes) {
    Describe(json, attributes, name);
    json << ",";
  }
  json << "\"inputs\":" << operands.size() << ",\"memory\":[";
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
  auto run = [callback](ffi::RemainingArgs operands, ffi::RemainingRets results,
                        ffi::Dictionary attributes) {
    return callback(Describe(operands, results, attributes).c_str())
               ? ffi::Error::Success()
               : ffi::Error::Internal("the stand-in failed; its traceback is on stderr");
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(run)->Call(frame);
}
