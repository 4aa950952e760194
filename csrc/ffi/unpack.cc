#include "kernels/unpack/unpack.h"

#include "ffi/ops.h"

namespace fb {

void UnpackOp(const Call& call, Context& context) {
  const Dimensions shape = call.Shape("packed", 2);
  const int64_t out_rows = call.Shape("rows", 1)[0];
  const Array packed = call.Get("packed", shape);
  const UnpackParams p{.groups = call.groups(),
                       .packed_rows = int(shape[0]),
                       .out_rows = int(out_rows),
                       .width = int(shape[1]),
                       .packed = packed,
                       .rows = call.Get("rows", {out_rows}, {DType::kInt32}),
                       .out = call.Get("out", {out_rows, shape[1]}, {packed.dtype})};
  Run(UnpackKernels(), p, context);
}

}  // namespace fb
