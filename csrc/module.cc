// The Python module: the handlers as capsules, the registry's rows, and planning without a GPU.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ffi/ops.h"
#include "kernels/attention/attention.h"
#include "kernels/attention_backward/attention_backward.h"
#include "kernels/embedding/embedding.h"
#include "kernels/layer_norm/layer_norm.h"
#include "kernels/unpack/unpack.h"
#include "kernels/weight_gradient/weight_gradient.h"
#include "xla/ffi/api/c_api.h"

namespace fb {
namespace {

namespace nb = nanobind;

nb::dict Handlers() {
  nb::dict handlers;
  for (size_t i = 0; i < std::size(kOps); ++i) {
    handlers[nb::cast(kOps[i].name)] = nb::capsule(Handler(i));
  }
  return handlers;
}

// (name, op, dtypes, min_sm, max_sm or None) for each row.
nb::list Kernels() {
  nb::list rows;
  auto add = [&](const char* op, const auto& table) {
    for (const KernelInfo& row : table) {
      nb::list dtypes;
      for (size_t i = 0; i < std::size(kDTypeNames); ++i) {
        if (row.dtypes.contains(DType(i))) dtypes.append(kDTypeNames[i]);
      }
      const auto max_sm = row.max_sm == kAnyLaterSm ? std::nullopt : std::optional(row.max_sm);
      rows.append(nb::make_tuple(row.name, op, dtypes, row.min_sm, max_sm));
    }
  };
  add("attention", AttentionKernels());
  add("embedding", EmbeddingKernels());
  add("gemm", GemmKernels());
  add("layer_norm", LayerNormKernels());
  add("unpack", UnpackKernels());
  add("attention_backward", AttentionBackwardKernels());
  add("embedding_backward", EmbeddingBackwardKernels());
  add("layer_norm_backward", LayerNormBackwardKernels());
  add("weight_gradient", WeightGradientKernels());
  return rows;
}

// The kernels that a call would launch, and the bytes of scratch that it needs.
std::pair<std::vector<std::string>, int64_t> Plan(
    std::string_view name,
    const std::vector<std::tuple<std::string, std::string, Dimensions>>& buffers,
    const std::map<std::string, Call::Option>& options, std::vector<std::string> forced_kernels,
    int sm, int multiprocessors) {
  const Op* op = std::ranges::find(kOps, name, &Op::name);
  Require(op != std::end(kOps), "the op is unknown");
  Call call;
  for (const auto& [buffer, dtype, dimensions] : buffers) {
    call.AddBuffer(buffer, dtype, dimensions, Context::PlaceholderPointer());
  }
  for (const auto& [option, value] : options) call.AddOption(option, value);
  Context context({sm, multiprocessors}, std::move(forced_kernels));
  op->run(call, context);
  return {context.planned_kernels(), context.scratch_used()};
}

}  // namespace
}  // namespace fb

NB_MODULE(_native, module) {
  nanobind::exception<fb::NoKernel>(module, "NoKernel");
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("handlers", fb::Handlers);
  module.def("kernels", fb::Kernels);
  module.def("plan", fb::Plan);
}
