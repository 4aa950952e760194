#include <algorithm>

#include "kernels/elementwise/clear.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

template <class Unit>
__global__ void ClearRows(Unit* data, int rows, int64_t row_units, Array count, int group_blocks) {
  const int group = blockIdx.x / group_blocks;
  const int64_t first = RowCount(count, group, rows) * row_units, size = rows * row_units;
  WaitForPreviousKernel();
  for (int64_t i = first + blockIdx.x % group_blocks * kThreads + threadIdx.x; i < size;
       i += group_blocks * kThreads) {
    data[group * size + i] = {};
  }
}

struct Spans {
  static constexpr int kCount = 4;
  Span spans[kCount] = {};
};

// A span need not start or end on a 16-byte boundary.
__global__ void ClearSpansKernel(NextKernel next, const __grid_constant__ Spans all) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  next.Release();
  WaitForPreviousKernel();
#pragma unroll
  for (const Span& span : all.spans) {
    auto* const halves = static_cast<uint16_t*>(span.array.data);
    const int64_t size = span.size * SizeOf(span.array.dtype) / 2;
    const int head = min(int64_t(-reinterpret_cast<uintptr_t>(halves) % 16 / 2), size);
    const int64_t units = (size - head) / 8, tail = head + 8 * units;
    if (thread < head) halves[thread] = 0;
    Clear({reinterpret_cast<uint4*>(halves + head), units}, thread, gridDim.x * kThreads);
    if (tail + thread < size) halves[tail + thread] = 0;
  }
}

}  // namespace

void ClearScratch(Context& context) {
  if (!context.NeedsClearing()) return;
  const Region region = context.TakeUncleared();
  ClearSpans({{{region.data, DType::kInt32}, 4 * region.size}}, context);
}

void ClearSpareRows(const Array& array, int groups, int rows, int width, const Array& count,
                    Context& context) {
  auto launch = [&]<class Unit>(Unit* data) {
    const int64_t row_units = int64_t{width} * SizeOf(array.dtype) / sizeof(Unit);
    const int group_blocks = std::min<int64_t>(CeilDiv(rows * row_units, kThreads),
                                               CeilDiv(8 * context.gpu().multiprocessors, groups));
    Launch(context, ClearRows<Unit>, {int64_t{groups} * group_blocks, kThreads}, data, rows,
           row_units, count, group_blocks);
  };
  if (array.IsAligned(width)) {
    launch(static_cast<uint4*>(array.data));
  } else {
    launch(static_cast<uint16_t*>(array.data));
  }
}

void ClearSpans(const std::vector<Span>& spans, Context& context) {
  for (auto next = spans.begin(); next != spans.end();) {
    Spans some;
    int64_t bytes = 0;
    for (Span& span : some.spans) {
      if (next != spans.end()) span = *next++;
      bytes = std::max(bytes, span.size * SizeOf(span.array.dtype));
    }
    const int64_t blocks =
        std::min<int64_t>(CeilDiv(bytes, 16 * kThreads), 8 * context.gpu().multiprocessors);
    Launch(context, ClearSpansKernel, {blocks, kThreads}, some);
  }
}

}  // namespace fb
