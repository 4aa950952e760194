// The part of Params that the layer norm and the embedding share: normalising rows.
#pragma once

#include <span>

#include "kernels/elementwise/partial_sums.h"
#include "kernels/params/parts.h"

namespace fb {

// Whether rows, whose width is a multiple of 8, can be moved 8 values at a time.
inline bool HasVectors(const Array& array) {
  return array.IsAligned(0, SizeOf(array.dtype) == 1 ? 8 : 16);
}

inline bool HaveVectors(std::initializer_list<Array> arrays) {
  return std::ranges::all_of(arrays, HasVectors);
}

// out = (z - mean) / sqrt(variance + epsilon) * gamma + beta, for rows z that the op supplies.
struct RowNormParams {
  int groups = 1, rows = 0, width = 0;
  Array row_count;  // Optional int32 scalar: later rows are left unwritten.
  // [width], in any floating-point dtype. No kernel of this call writes them. Beta is optional,
  // and without gamma out is z.
  Array gamma, beta;
  float epsilon = 0;
  bool is_rms = false;       // Whether the mean is taken to be zero.
  Array out;                 // Optional, dense [rows, width], in any floating-point dtype.
  Array sum;                 // Optional, dense [rows, width]: receives z.
  Array bias;                // Optional, like gamma: a term of every z.
  QuantizedOut quantized;    // The same as out, in 8 bits.
  bool interleaved = false;  // Whether all 8-bit arrays are [width / 32, rows, 32].
  Dropout dropout;           // Of out, or with drops_input of a term of z that the op chooses.
  bool drops_input = false;

  bool HasVectors() const {
    return width % 8 == 0 && HaveVectors({gamma, beta, bias, out, sum, quantized, dropout.mask});
  }
};

// The cotangents of a norm, of which all but the first are optional.
struct RowNormGradients {
  Array out, sum;           // Inputs: dense [rows, width], in any floating-point dtype.
  Array z, dropped;         // Results of that shape: for z, and for the term before its dropout.
  Array gamma, beta, bias;  // Results of [width]. The bias is added before the dropout.
};

// The Params of an op's gradient. The norm's results are not used.
template <class Forward>
struct RowNormBackward {
  Forward forward;
  RowNormGradients d;
  // Host only: the op's other partial sums, to be reduced together with the parameters'.
  std::span<const PartialSums> other_sums;

  DType dtype() const { return forward.dtype(); }
  bool ResultsAreAligned() const { return HaveVectors({d.z, d.dropped}); }
};

}  // namespace fb
