// The gradients of attention, in two passes that each compute the probabilities again.
//
// With P the probabilities, D their dropout, and delta the row sums of out * d_out:
//
//   dS = P * (D(d_out @ value^T) - delta)
//   the queries' pass   d_query = scale * dS @ key; it also leaves delta for the other
//   the keys' pass      d_key = scale * dS^T @ query, and d_value = D(P)^T @ d_out
//
// A tile of a result belongs to one warpgroup, so no sum needs atomics and all are deterministic.
// The keys' pass is the queries' on transposed Params: its "queries" are the keys that it owns.
// For short sequences, one kernel does both.
// Rows that are past a length, outside every sequence, or hidden by the key mask get zeros.
#pragma once

#include "kernels/attention/attention.h"

namespace fb {

struct AttentionBackwardParams {
  AttentionParams forward;  // With the out and statistics that it saved, out in the input's dtype.
  Heads d_out;
  // The results are optional. These have the input's dtype, and an entry for each group.
  Heads d_query, d_key, d_value;
  // These have any floating-point dtype and their operands' strides, and sum over what shares an
  // entry.
  PerScore d_bias;
  Array d_relative_bias, d_traced_scale;

  DType dtype() const { return forward.dtype(); }
};

// The Params of the keys' pass. It has no key mask, since hidden keys only spoil their own rows.
AttentionParams Transposed(AttentionParams params);

Table<AttentionBackwardParams> AttentionBackwardKernelsSm90();
Table<AttentionBackwardParams> AttentionBackwardKernelsSm80();
Table<AttentionBackwardParams> AttentionBackwardKernelsSm75();
const Table<AttentionBackwardParams>& AttentionBackwardKernels();

// Needs ReserveScratch on the forward Params.
void AttentionBackward(const AttentionBackwardParams& params, Context& context);

}  // namespace fb
