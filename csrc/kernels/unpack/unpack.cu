// Copies rows at any alignment, a warp to a row. XLA's gather moves one element a thread, and took
// 250 us on an H100 for the 65,536 rows of a padded BERT-base batch.
#include "kernels/runtime/launch.cuh"
#include "kernels/unpack/unpack.h"

namespace fb {
namespace {

constexpr int kWarps = 8;

template <class Unit>
__global__ void __launch_bounds__(32 * kWarps) UnpackKernel(UnpackParams p, int group_blocks) {
  const int group = blockIdx.x / group_blocks;
  const int row = blockIdx.x % group_blocks * kWarps + threadIdx.x / 32;
  WaitForPreviousKernel();
  if (row >= p.out_rows) return;
  const int source = p.rows.Group<const int>(group)[row];
  const bool real = 0 <= source && source < p.packed_rows;
  const int64_t row_bytes = int64_t{p.width} * SizeOf(p.packed.dtype);
  const int64_t packed_row = (p.packed.group_stride ? int64_t{group} * p.packed_rows : 0) + source;
  const int units = row_bytes / sizeof(Unit);
  const Unit* __restrict__ from = static_cast<const Unit*>(p.packed.data) + packed_row * units;
  Unit* __restrict__ to =
      static_cast<Unit*>(p.out.data) + (int64_t{group} * p.out_rows + row) * units;
  // Bytes of 255 are NaN in every floating-point dtype.
  Unit filler;
  memset(&filler, source < 0 ? 0 : 255, sizeof filler);
  constexpr int kAtOnce = sizeof(Unit) == 16 ? 4 : 16;
  for (int first = threadIdx.x % 32; first < units; first += 32 * kAtOnce) {
    Unit values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      values[i] = real && first + 32 * i < units ? from[first + 32 * i] : filler;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + 32 * i < units) to[first + 32 * i] = values[i];
    }
  }
}

void LaunchUnpack(const UnpackParams& p, Context& context) {
  const int group_blocks = CeilDiv(p.out_rows, kWarps);
  auto has_units = [&](int bytes) {
    return p.packed.IsAligned(p.width, bytes) && p.out.IsAligned(0, bytes);
  };
  Launch(context,
         has_units(16)  ? UnpackKernel<uint4>
         : has_units(4) ? UnpackKernel<uint32_t>
                        : UnpackKernel<uint16_t>,
         {int64_t{p.groups} * group_blocks, 32 * kWarps}, p, group_blocks);
}

}  // namespace

const Table<UnpackParams>& UnpackKernels() {
  static const Table<UnpackParams> table{
      {{"unpack_rows", kFloatDTypes, 75, kAnyLaterSm}, LaunchUnpack}};
  return table;
}

}  // namespace fb
