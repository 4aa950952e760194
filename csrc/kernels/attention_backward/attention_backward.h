// The gradients of attention, in two passes that each compute the probabilities again.
//
// With P the probabilities, D their dropout, and delta the row sums of out * d_out:
//
//   dS = P * (D(d_out @ value^T) - delta)
//   the query pass   d_query = scale * dS @ key; it also stores delta for the key pass
//   the key pass     d_key = scale * dS^T @ query, and d_value = D(P)^T @ d_out
//
// Each output tile belongs to one warpgroup, so there are no atomics and results are deterministic.
// The key pass runs like the query pass on transposed Params, whose "queries" are the keys. For
// short sequences, one kernel does both passes. Rows that are past a length, outside every
// sequence, or hidden by the key mask get zeros.
#pragma once

#include "kernels/attention/attention.h"

namespace fb {

struct AttentionBackwardParams {
  AttentionParams forward;  // Includes the saved statistics, and out in the input's dtype.
  Heads d_out;
  // The results are optional. These have the input's dtype, and an entry for each group.
  Heads d_query, d_key, d_value;
  // Any floating-point dtype, with their operands' strides. Broadcast axes are summed over.
  PerScore d_bias;
  Array d_relative_bias, d_traced_scale;

  DType dtype() const { return forward.dtype(); }
};

// The Params of the key pass. It needs no key mask: a masked key affects only its own output row.
AttentionParams Transposed(AttentionParams params);

void AttentionBackward(const AttentionBackwardParams& params, Context& context);

}  // namespace fb
