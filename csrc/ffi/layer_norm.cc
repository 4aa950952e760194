#include "kernels/layer_norm/layer_norm.h"

#include "ffi/ops.h"

namespace fb {

RowNormParams ReadRowNorm(const Call& call) {
  const Dimensions shape = call.Shape("out", 2);
  return {.groups = call.groups(),
          .rows = int(shape[0]),
          .width = int(shape[1]),
          .row_count = call.Optional("token_count", {}, {DType::kInt32}),
          .gamma = call.Get("gamma", {shape[1]}),
          .beta = call.Get("beta", {shape[1]}),
          .epsilon = call.Float("epsilon"),
          .out = call.Get("out", shape),
          .sum = call.Optional("sum", shape),
          .bias = call.Optional("bias", {shape[1]})};
}

void LayerNormOp(const Call& call, Context& context) {
  const RowNormParams norm = ReadRowNorm(call);
  const Array x = call.Get("x", {norm.rows, norm.width});
  LayerNorm({.x = x,
             .residual = call.Optional("residual", {norm.rows, norm.width}, {x.dtype}),
             .norm = norm},
            context);
}

}  // namespace fb
