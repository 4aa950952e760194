// The part of Params that the layer norm and the embedding share: normalising rows.
#pragma once

#include "kernels/common/types.h"

namespace fb {

// out = (z - mean) / sqrt(variance + epsilon) * gamma + beta, for rows z that the op supplies.
struct RowNormParams {
  int groups = 1, rows = 0, width = 0;
  Array row_count;    // Optional int32 scalar: later rows are left unwritten.
  Array gamma, beta;  // [width], in any floating-point dtype. No kernel of this call writes them.
  float epsilon = 0;
  Array out;   // Dense [rows, width], in any floating-point dtype.
  Array sum;   // Optional, dense [rows, width]: receives z.
  Array bias;  // Optional, like gamma: a term of every z.
};

}  // namespace fb
