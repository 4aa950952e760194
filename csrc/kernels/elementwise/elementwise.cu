#include "kernels/device/numeric.cuh"
#include "kernels/elementwise/elementwise.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    Kernel(const __grid_constant__ ElementwiseParams p, int group_blocks) {
  const int group = blockIdx.x / group_blocks;
  const int64_t first = (int64_t{blockIdx.x % group_blocks} * kThreads + threadIdx.x) * kSize;
  WaitForPreviousKernel();
  if (first >= p.size) return;

  float x[kSize], y[kSize];
  auto take = [&](const Array& array, auto f) {
    if (!array) return;
    LoadFloats(y, array, group, first);
#pragma unroll
    for (int i = 0; i < kSize; ++i) f(x[i], y[i]);
  };
  LoadFloats(x, p.x, group, first);
  take(p.factor, [](float& x, float y) { x *= y; });
  take(p.addend, [](float& x, float y) { x += y; });
  StoreFloats(x, p.out, group, first);
}

}  // namespace

void Elementwise(const ElementwiseParams& p, Context& context) {
  const bool vectorizes = p.size % 8 == 0 && p.x.IsAligned() && p.factor.IsAligned() &&
                          p.addend.IsAligned() && p.out.IsAligned();
  const int64_t group_blocks = CeilDiv(p.size, kThreads * (vectorizes ? 8 : 1));
  Launch(context, vectorizes ? Kernel<8> : Kernel<1>, {p.groups * group_blocks, kThreads}, p,
         int(group_blocks));
}

}  // namespace fb
