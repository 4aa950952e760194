#include <algorithm>

#include "kernels/common/clear.h"
#include "kernels/common/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

__global__ void ClearRegion(Region region) {
  ReleaseNextKernel();
  WaitForPreviousKernel();
  Clear(region, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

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

}  // namespace

void ClearScratch(Context& context) {
  const Region region = context.TakeUncleared();
  const int64_t blocks =
      std::min<int64_t>(CeilDiv(region.size, kThreads), context.gpu().multiprocessors);
  Launch(context, ClearRegion, {blocks, kThreads}, region);
}

void ClearSpareRows(const Array& array, int groups, int rows, int width, const Array& count,
                    Context& context) {
  if (context.planning()) return;
  auto launch = [&]<class Unit>(Unit* data) {
    const int64_t row_units = int64_t{width} * SizeOf(array.dtype) / sizeof(Unit);
    const int group_blocks = std::min<int64_t>(CeilDiv(rows * row_units, kThreads),
                                               CeilDiv(4 * context.gpu().multiprocessors, groups));
    Launch(context, ClearRows<Unit>, {int64_t{groups} * group_blocks, kThreads}, data, rows,
           row_units, count, group_blocks);
  };
  if (array.IsAligned(width)) {
    launch(static_cast<uint4*>(array.data));
  } else {
    launch(static_cast<uint16_t*>(array.data));
  }
}

}  // namespace fb
