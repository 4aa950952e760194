// The part of Params that the layer norm and the embedding share: normalising rows.
#pragma once

#include "kernels/common/quantized.h"

namespace fb {

// out = (z - mean) / sqrt(variance + epsilon) * gamma + beta, for rows z that the op supplies.
struct RowNormParams {
  int groups = 1, rows = 0, width = 0;
  Array row_count;  // Optional int32 scalar: later rows are left unwritten.
  // [width], in any floating-point dtype. No kernel of this call writes them. Without them, out is
  // z.
  Array gamma, beta;
  float epsilon = 0;
  Array out;                 // Optional, dense [rows, width], in any floating-point dtype.
  Array sum;                 // Optional, dense [rows, width]: receives z.
  Array bias;                // Optional, like gamma: a term of every z.
  QuantizedOut quantized;    // The same as out, in 8 bits.
  bool interleaved = false;  // Whether all 8-bit arrays are [width / 32, rows, 32].
};

// Whether rows, whose width is a multiple of 8, can be moved 8 values at a time.
inline bool HasVectors(const Array& array) {
  return array.IsAligned(0, SizeOf(array.dtype) == 1 ? 8 : 16);
}

}  // namespace fb
