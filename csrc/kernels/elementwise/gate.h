// out = activation(a) * b + addend, for rows that are a and b side by side, and its gradient.
#pragma once

#include "kernels/params/parts.h"
#include "kernels/runtime/context.h"

namespace fb {

// Arrays are dense, in any floating-point dtypes.
struct GateParams {
  int groups = 1, rows = 0, width = 0;
  // Optional int32 scalar, which no kernel of this call writes. Later rows are left unwritten.
  Array row_count;
  Array halves;  // [rows, 2 * width].
  Activation activation = Activation::kNone;
  // Whether each element of `halves` is replaced by the derivative of out with respect to it.
  bool saves_derivatives = false;
  Array addend;  // Optional [rows, width].
  Array out;     // [rows, width].
};

void Gate(const GateParams& params, Context& context);

// d_halves = derivatives * d_out, in each half.
struct GateBackwardParams {
  int groups = 1, rows = 0, width = 0;
  Array row_count;
  Array d_out;                  // [rows, width].
  Array derivatives, d_halves;  // [rows, 2 * width].
};

void GateBackward(const GateBackwardParams& params, Context& context);

}  // namespace fb
