// A thread takes the same kSize columns of both halves of a row, and writes only where it has read.
// Vectors need a width that is a multiple of 8, and arrays aligned to 16 bytes.
#include "kernels/device/activation.cuh"
#include "kernels/elementwise/gate.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

// Calls `f(group, own, first)` for this thread's vectors. They start at `own` in an array of
// [rows, width], and at `first` in the first half of one of [rows, 2 * width].
template <int kSize, class Params, class F>
FB_DEVICE void ForEachVector(NextKernel next, const Params& p, int group_blocks, F f) {
  const int group = blockIdx.x / group_blocks, row_vectors = p.width / kSize;
  const int64_t vectors = int64_t{RowCount(p.row_count, group, p.rows)} * row_vectors;
  next.Release();
  WaitForPreviousKernel();
  for (int64_t i = blockIdx.x % group_blocks * kThreads + threadIdx.x; i < vectors;
       i += group_blocks * kThreads) {
    f(group, i * kSize, i * kSize + i / row_vectors * p.width);
  }
}

// With one branch on the dtype for both loads, they are in flight together.
template <int kSize>
FB_DEVICE void LoadHalves(float (&a)[kSize], float (&b)[kSize], const Array& halves, int group,
                          int64_t first, int width) {
  VisitFloat(halves.dtype, [&]<class T>(T) {
    const auto* at =
        reinterpret_cast<const Vector<T, kSize>*>(halves.Group<const T>(group) + first);
    const auto left = at[0], right = at[width / kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) a[i] = left[i], b[i] = right[i];
  });
}

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    GateKernel(NextKernel next, const __grid_constant__ GateParams p, int group_blocks) {
  // Eight values are a vector of 16-bit ones, whose rounding hides the fast forms' error.
  using F = Activations<kSize == 8>;
  const float argument_scale = ArgumentScale(p.activation);
  ForEachVector<kSize>(next, p, group_blocks, [&](int group, int64_t own, int64_t first) {
    float a[kSize], b[kSize], out[kSize] = {};
    LoadHalves(a, b, p.halves, group, first, p.width);
    if (p.addend) LoadFloats(out, p.addend, group, own);
    VisitActivation(p.activation, [&]<Activation kActivation>() {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float x = a[i] * argument_scale, activated = F::template Apply<kActivation>(x);
        out[i] = fmaf(activated, b[i], out[i]);
        a[i] = F::template Derivative<kActivation>(x) * b[i];
        b[i] = activated;
      }
    });
    StoreFloats(out, p.out, group, own);
    if (!p.saves_derivatives) return;
    StoreFloats(a, p.halves, group, first);
    StoreFloats(b, p.halves, group, first + p.width);
  });
}

template <int kSize>
__global__ void __launch_bounds__(kThreads)
    GateBackwardKernel(NextKernel next, const __grid_constant__ GateBackwardParams p,
                       int group_blocks) {
  ForEachVector<kSize>(next, p, group_blocks, [&](int group, int64_t own, int64_t first) {
    float d_out[kSize], a[kSize], b[kSize];
    LoadFloats(d_out, p.d_out, group, own);
    LoadHalves(a, b, p.derivatives, group, first, p.width);
#pragma unroll
    for (int i = 0; i < kSize; ++i) a[i] *= d_out[i], b[i] *= d_out[i];
    StoreFloats(a, p.d_halves, group, first);
    StoreFloats(b, p.d_halves, group, first + p.width);
  });
}

template <class Params>
void LaunchVectors(void (*kernel)(NextKernel, Params, int), int size, const Params& p,
                   Context& context) {
  const int group_blocks = std::min<int64_t>(CeilDiv(int64_t{p.rows} * (p.width / size), kThreads),
                                             CeilDiv(32 * context.gpu().multiprocessors, p.groups));
  Launch(context, kernel, {int64_t{p.groups} * group_blocks, kThreads}, p, group_blocks);
}

bool Vectorizes(int width, std::initializer_list<Array> arrays) {
  return width % 8 == 0 &&
         std::ranges::all_of(arrays, [](const Array& array) { return array.IsAligned(); });
}

}  // namespace

void Gate(const GateParams& p, Context& context) {
  if (!Vectorizes(p.width, {p.halves, p.addend, p.out})) {
    LaunchVectors(GateKernel<1>, 1, p, context);
  } else if (p.halves.dtype == DType::kFloat32) {
    LaunchVectors(GateKernel<4>, 4, p, context);
  } else {
    LaunchVectors(GateKernel<8>, 8, p, context);
  }
}

void GateBackward(const GateBackwardParams& p, Context& context) {
  if (Vectorizes(p.width, {p.d_out, p.derivatives, p.d_halves})) {
    LaunchVectors(GateBackwardKernel<8>, 8, p, context);
  } else {
    LaunchVectors(GateBackwardKernel<1>, 1, p, context);
  }
}

}  // namespace fb
