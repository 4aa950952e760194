// out[i] = packed[rows[i]], or zeros where rows[i] is negative, or NaN where it is past the end.
#pragma once

#include "kernels/runtime/registry.h"

namespace fb {

struct UnpackParams {
  int groups = 1, packed_rows = 0, out_rows = 0, width = 0;
  Array packed;  // Dense [packed_rows, width].
  Array rows;    // int32 [out_rows].
  Array out;     // Dense [out_rows, width], in the dtype of packed.

  DType dtype() const { return packed.dtype; }
};

const Table<UnpackParams>& UnpackKernels();

}  // namespace fb
