// Copies arrays of heads in one launch, cutting each head short or padding it with zeros.
#pragma once

#include "kernels/params/parts.h"
#include "kernels/runtime/context.h"

namespace fb {

struct CopyHeadsParams {
  struct Copy {
    Heads from, to;  // One dtype, not interleaved. Groups share both arrays or neither.
    int tokens, heads;
  };

  int groups = 1, from_size = 0, to_size = 0;
  Array token_count;  // Optional int32 scalar: later tokens are left alone.
  int count = 0;
  Copy copies[5];  // Their dtypes have one size.
};

void CopyHeads(const CopyHeadsParams& params, Context& context);

}  // namespace fb
