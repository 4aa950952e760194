#include "kernels/rope/rope.h"

#include <cmath>
#include <numbers>

#include "ffi/ops.h"

namespace fb {

Rotary ReadRotary(const Call& call, int rows, int width, int head_size, const char* gamma) {
  if (head_size > Rotary::kMaxHeadSize) {
    throw NoKernel("the head size is " + std::to_string(head_size) + ", and kernels take at most " +
                   std::to_string(Rotary::kMaxHeadSize));
  }
  Rotary rotary{.positions = call.Get("positions", {rows}, {DType::kInt32}),
                .epsilon = call.Float("epsilon"),
                .head_size = head_size,
                .rotated_heads = call.Int("rotated_heads")};
  Require(head_size > 0 && head_size % 2 == 0 && width % head_size == 0 &&
              rotary.rotated_heads >= 0 && rotary.rotated_heads <= width / head_size,
          "the rotated heads do not fit the rows");
  if (call.Has(gamma) && call.Rank(gamma) == 2) {
    rotary.gamma = call.Get(gamma, {rotary.rotated_heads, head_size});
    rotary.gamma_stride = head_size;
  } else {
    rotary.gamma = call.Optional(gamma, {head_size});
  }
  const double theta = call.Double("theta"), scaling = call.Double("scaling");
  for (int i = 0; i < head_size / 2; ++i) {
    const double turns = std::pow(theta, -2. * i / head_size) / scaling / (2 * std::numbers::pi);
    rotary.turns[i] = std::llrint(std::fmod(turns, 1) * 0x1p32);
  }
  return rotary;
}

static RopeParams ReadRope(const Call& call) {
  const Dimensions shape = call.Shape("x", 3);
  if (shape[1] * shape[2] > kMaxExtent) throw NoKernel("a token has too many heads");
  return {.groups = call.groups(),
          .rows = int(shape[0]),
          .heads = int(shape[1]),
          .row_count = ReadTokenCount(call),
          .x = call.Get("x", shape),
          .out = call.Optional("out", shape),
          .rotary = ReadRotary(call, shape[0], shape[1] * shape[2], shape[2], "gamma")};
}

void RopeOp(const Call& call, Context& context) { Rope(ReadRope(call), context); }

void RopeBackwardOp(const Call& call, Context& context) {
  const Dimensions shape = call.Shape("x", 3);
  RopeBackwardParams p{ReadRope(call), call.Get("d_out", shape), call.Optional("d_x", shape)};
  if (p.forward.rotary.gamma) {
    p.d_gamma = call.Gradient("gamma", call.Shape("gamma", call.Rank("gamma")));
  }
  RopeBackward(p, context);
  ZeroSpareRows(call, {"d_x"}, context);
}

}  // namespace fb
