// Adds up the float32 partial sums that blocks leave, in a fixed order.
#pragma once

#include "kernels/runtime/context.h"

namespace fb {

// out[group][i] = the sum over rows of parts[group][row][i], and over groups if they share out.
struct PartialSums {
  float* parts;  // Dense [groups, rows, size].
  int groups;
  int64_t rows, size;
  Array out;  // [size], in any floating-point dtype. If it is absent, nothing is done.
};

// Each launch handles up to four of the sums.
void AddUp(std::vector<PartialSums> sums, Context& context);

}  // namespace fb
