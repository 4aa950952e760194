#include "kernels/layer_norm/layer_norm.h"

#include "ffi/ops.h"
#include "ffi/quantized.h"

namespace fb {

RowNormParams ReadRowNorm(const Call& call, bool interleaved) {
  const Dimensions shape = call.Shape("out", interleaved ? 3 : 2);
  const int64_t rows = shape[interleaved], width = interleaved ? 32 * shape[0] : shape[1];
  const Results results = ReadResults(call, shape);
  Require(!interleaved || (shape[2] == 32 && !results.floats), "the interleaved result is wrong");
  return {.groups = call.groups(),
          .rows = int(rows),
          .width = int(width),
          .row_count = call.Optional("token_count", {}, {DType::kInt32}),
          .gamma = call.Get("gamma", {width}),
          .beta = call.Get("beta", {width}),
          .epsilon = call.Float("epsilon"),
          .out = results.floats,
          .sum = call.Optional("sum", {rows, width}),
          .bias = call.Optional("bias", {width}),
          .quantized = results.quantized,
          .interleaved = interleaved};
}

void LayerNormOp(const Call& call, Context& context) {
  const RowNormParams norm = ReadRowNorm(call, call.Int("interleaved"));
  const Dimensions shape = call.Shape("out", call.Rank("out"));
  const Array x = call.Get("x", shape, norm.interleaved ? kByteDTypes : LayerNormParams::kDTypes);
  LayerNorm({.x = x,
             .residual = call.Optional("residual", shape, {x.dtype}),
             .x_scales = ReadScales(call, "x", norm.rows),
             .residual_scales = ReadScales(call, "residual", norm.rows),
             .norm = norm},
            context);
}

}  // namespace fb
