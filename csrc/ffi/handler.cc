// The one place that knows XLA's types: it turns a call frame into a Call for each piece.
//
// Buffers are [pieces, groups, ...], operands first. The attribute "buffers" names all but the last
// result, which is [pieces, bytes] of scratch. Every other attribute is an option.
#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "ffi/ops.h"
#include "xla/ffi/api/ffi.h"

namespace fb {
namespace {

namespace ffi = xla::ffi;

std::string_view NameOf(ffi::DataType dtype) {
  constexpr ffi::DataType kInOrder[] = {ffi::PRED, ffi::S8,  ffi::F8E4M3FN, ffi::F16,
                                        ffi::BF16, ffi::F32, ffi::S32,      ffi::U32};
  static_assert(std::size(kInOrder) == std::size(kDTypeNames));
  const auto* known = std::ranges::find(kInOrder, dtype);
  return known == std::end(kInOrder) ? "this dtype" : kDTypeNames[known - kInOrder];
}

std::vector<std::string> Split(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

Call ReadOptions(const ffi::Dictionary& attributes) {
  Call call;
  for (auto it = attributes.begin(); it != attributes.end(); ++it) {
    if (attributes.isa<int64_t>(it)) {
      call.AddOption(std::string(*it), *attributes.get<int64_t>(*it));
    } else if (attributes.isa<double>(it)) {
      call.AddOption(std::string(*it), *attributes.get<double>(*it));
    } else if (attributes.isa<std::string_view>(it)) {
      call.AddOption(std::string(*it), std::string(*attributes.get<std::string_view>(*it)));
    }
  }
  return call;
}

void Execute(const Op& op, cudaStream_t stream, const ffi::Dictionary& attributes,
             const ffi::RemainingArgs& operands, const ffi::RemainingRets& results) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(**results.get<ffi::AnyBuffer>(i));
  Call call = ReadOptions(attributes);
  const std::vector<std::string> names = Split(call.String("buffers"));
  Require(buffers.size() == names.size() + 1, "the buffers do not match their names");
  const ffi::AnyBuffer& scratch = buffers.back();
  for (const ffi::AnyBuffer& buffer : buffers) {
    Require(buffer.dimensions().size() >= 2 && scratch.dimensions().size() == 2 &&
                buffer.dimensions()[0] == scratch.dimensions()[0],
            "the buffers do not have the same pieces");
  }

  const Gpu gpu = Gpu::Current();
  const int64_t pieces = scratch.dimensions()[0];
  for (int64_t piece = 0; piece < pieces; ++piece) {
    auto start = [&](const ffi::AnyBuffer& buffer) {
      return static_cast<char*>(buffer.untyped_data()) + buffer.size_bytes() / pieces * piece;
    };
    for (size_t i = 0; i < names.size(); ++i) {
      const auto dimensions = buffers[i].dimensions();
      call.AddBuffer(names[i], NameOf(buffers[i].element_type()),
                     {dimensions.begin() + 1, dimensions.end()}, start(buffers[i]));
    }
    Context context(gpu, Split(call.String("forced_kernels")), stream, start(scratch),
                    scratch.size_bytes() / pieces);
    op.run(call, context);
  }
}

template <size_t kIndex>
XLA_FFI_Error* HandlerOf(XLA_FFI_CallFrame* frame) {
  constexpr auto run = [](cudaStream_t stream, ffi::Dictionary attributes,
                          ffi::RemainingArgs operands, ffi::RemainingRets results) {
    try {
      Execute(kOps[kIndex], stream, attributes, operands, results);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string(kOps[kIndex].name) + ": " + error.what());
    }
  };
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .Attrs()
                             .RemainingArgs()
                             .RemainingRets()
                             .To(run, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

}  // namespace

void* Handler(size_t index) {
  constexpr auto handlers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<XLA_FFI_Handler*, sizeof...(kIndex)>{HandlerOf<kIndex>...};
  }(std::make_index_sequence<std::size(kOps)>());
  return reinterpret_cast<void*>(handlers.at(index));
}

}  // namespace fb
