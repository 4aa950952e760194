#include "ffi/ops.h"
#include "ffi/quantized.h"
#include "kernels/layer_norm/layer_norm.h"

namespace fb {

// The layer norm's kernel, without the norm.
void QuantizeOp(const Call& call, Context& context) {
  const Dimensions shape = call.Shape("out", 2);
  const QuantizedOut out = ReadResults(call, shape).quantized;
  Require(bool(out), "out must have 8 bits");
  LayerNorm({.x = call.Get("x", shape),
             .norm = {.groups = call.groups(),
                      .rows = int(shape[0]),
                      .width = int(shape[1]),
                      .quantized = out}},
            context);
}

}  // namespace fb
