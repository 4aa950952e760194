#include "kernels/common/activation.cuh"
#include "kernels/common/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

template <int kSize, bool kFast>
__global__ void __launch_bounds__(kThreads)
    Kernel(const __grid_constant__ ElementwiseParams p, int group_blocks) {
  const int group = blockIdx.x / group_blocks;
  const int64_t first = (int64_t{blockIdx.x % group_blocks} * kThreads + threadIdx.x) * kSize;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (first >= p.size) return;

  float x[kSize] = {}, arguments[kSize] = {};
  auto load = [&]<class T>(T, float* to, const Array& array) {
    if (!array) return;
    const auto vector = *reinterpret_cast<const Vector<T, kSize>*>(array.Group<T>(group) + first);
#pragma unroll
    for (int i = 0; i < kSize; ++i) to[i] = vector[i];
  };
  VisitFloat(p.arguments.dtype, [&](auto t) {
    // In one branch, both loads are in flight together.
    if (p.x && p.x.dtype == p.arguments.dtype) {
      load(t, arguments, p.arguments), load(t, x, p.x);
    } else {
      load(t, arguments, p.arguments);
      VisitFloat(p.x.dtype, [&](auto u) { load(u, x, p.x); });
    }
  });
  VisitActivation(p.activation, [&]<Activation kActivation>() {
    using F = Activations<kFast>;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      x[i] = p.x ? x[i] * F::template Slope<kActivation>(arguments[i])
                 : F::template Apply<kActivation>(arguments[i]);
    }
  });
  VisitFloat(p.out.dtype, [&]<class T>(T) {
    *reinterpret_cast<Vector<T, kSize>*>(p.out.Group<T>(group) + first) = Vector<T, kSize>::From(x);
  });
}

}  // namespace

void Elementwise(const ElementwiseParams& p, Context& context) {
  const bool vectorizes =
      p.size % 8 == 0 && p.x.IsAligned() && p.arguments.IsAligned() && p.out.IsAligned();
  const auto kernel = !vectorizes                ? Kernel<1, false>
                      : SizeOf(p.out.dtype) == 2 ? Kernel<8, true>
                                                 : Kernel<8, false>;
  const int64_t group_blocks = CeilDiv(p.size, kThreads * (vectorizes ? 8 : 1));
  Launch(context, kernel, {p.groups * group_blocks, kThreads}, p, int(group_blocks));
}

}  // namespace fb
