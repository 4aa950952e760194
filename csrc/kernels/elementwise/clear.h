// Kernels that only write zeros.
#pragma once

#include "kernels/runtime/context.h"

namespace fb {

// Zeroes the context's ZeroedScratch, unless an earlier kernel has.
void ClearScratch(Context& context);

// Zeroes the rows from `count` on, in each group of a dense [groups, rows, width] array.
void ClearSpareRows(const Array& array, int groups, int rows, int width, const Array& count,
                    Context& context);

// The first `size` elements of an array, of 16 or 32 bits.
struct Span {
  Array array;
  int64_t size;
};

// Zeroes the spans, up to four per launch.
void ClearSpans(const std::vector<Span>& spans, Context& context);

}  // namespace fb
