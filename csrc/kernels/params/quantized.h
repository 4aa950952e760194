// The parts of Params that describe 8-bit operands and results.
#pragma once

#include "kernels/params/types.h"

namespace fb {

// What 8-bit values are multiplied by: a float32 for each row, or one for all. 1 if absent.
struct Scales : Array {
  int stride = 0;

  FB_HOST_DEVICE float At(int group, int row = 0) const {
    return data ? Group<const float>(group)[row * stride] : 1.f;
  }
};

// An optional result in 8 bits, dense: x / scale, to nearest even, saturating at 127 or 448.
struct QuantizedOut : Array {
  Scales scale;  // One for all rows. No kernel of this call writes it.
  // Optional float32 [rows], written by the kernel. It replaces `scale`: each row gets the scale at
  // which its largest magnitude just fits, or NaN if the row holds a NaN.
  Array row_scales;
  // Whether each 64 columns are first multiplied by kron(H8, I4, H2) / 4, of Hadamard matrices, and
  // the column with the bits abcdef is moved to decabf.
  bool hadamard = false;

  // How many leading columns get the Hadamard transform.
  FB_HOST_DEVICE int HadamardColumns(int width) const {
    return hadamard && width % 8 == 0 ? width & ~63 : 0;
  }
};

}  // namespace fb
