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
  const int64_t first = count ? RowCount(count, group, rows) * row_units : 0,
                size = rows * row_units;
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

// Without a count, this clears all rows.
static void LaunchRows(const Array& array, int groups, int rows, int64_t width, const Array& count,
                       Context& context) {
  auto launch = [&]<class Unit>(Unit* data) {
    const int64_t row_units = width * SizeOf(array.dtype) / sizeof(Unit);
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

void ClearSpareRows(const Array& array, int groups, int rows, int width, const Array& count,
                    Context& context) {
  LaunchRows(array, groups, rows, width, count, context);
}

void ClearArray(const Array& array, int64_t size, Context& context) {
  LaunchRows({array.data, array.dtype}, 1, 1, size, {}, context);
}

}  // namespace fb
