// Rotary positions with an optional RMS norm of each head, and their gradients.
//
// A head is spread over a power of two of neighbouring lanes, each of which holds both elements of
// its pairs. So a rotation needs no shuffle, a thread writes only what it has read, and a warp
// takes several heads of one token at once: a pass.
//
// In the forward kernel a warp finds a token's sines and cosines once, and makes all its passes. In
// the backward one a warp makes the same pass for many tokens, which keeps its sums for gamma in
// registers. Vectors need a head size that is a multiple of 16, and arrays aligned to 16 bytes.
#include <bit>

#include "kernels/device/numeric.cuh"
#include "kernels/device/rotary.cuh"
#include "kernels/elementwise/partial_sums.h"
#include "kernels/rope/rope.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kWarps = 4;

// A lane's share of any head: kCount runs of kSize pairs.
template <int kSize, int kCount>
class HeadShare {
 public:
  static constexpr int kPairs = kSize * kCount;
  static_assert(32 * kPairs >= Rotary::kMaxHeadSize / 2);
  using Values = float[2][kPairs];  // By half of the head.

  explicit HeadShare(int head_size)
      : half_(head_size / 2), lanes_(std::bit_ceil<unsigned>(CeilDiv(half_, kPairs))) {}

  FB_HOST_DEVICE int HeadsPerPass() const { return 32 / lanes_; }
  FB_DEVICE int HeadInPass() const { return Lane() / lanes_; }

  template <class F>
  FB_DEVICE static void ForEach(F f) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) f(0, i), f(1, i);
  }

  // Reads the head that starts at `first`. What lies past its end, or is not `wanted`, is zero.
  FB_DEVICE void Load(Values& x, const Array& array, int group, int64_t first, bool wanted) const {
    ForEach([&](int half, int i) { x[half][i] = 0; });
    ForEachRun(array, group, first, wanted, [&](const auto& run, int half, int i) {
      const auto values = run;
#pragma unroll
      for (int j = 0; j < kSize; ++j) x[half][i + j] = values[j];
    });
  }

  FB_DEVICE void Store(const Values& x, const Array& array, int group, int64_t first,
                       bool wanted) const {
    ForEachRun(array, group, first, wanted,
               [&]<class Run>(Run& run, int half, int i) { run = Run::From(&x[half][i]); });
  }

  // The mean of a * b over a head. The whole warp must call this, as it must InverseRms.
  FB_DEVICE float MeanProduct(const Values& a, const Values& b) const {
    float sum = 0;
    ForEach([&](int half, int i) { sum = fmaf(a[half][i], b[half][i], sum); });
    for (int step = 1; step < lanes_; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum / (2 * half_);
  }

  FB_DEVICE float InverseRms(const Values& x, float epsilon) const {
    return rsqrtf(MeanProduct(x, x) + epsilon);
  }

  FB_DEVICE void LoadTurns(uint32_t (&turns)[kPairs], const Rotary& rotary, bool inverse) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t own = rotary.turns[min(Pair(i), half_ - 1)];
      turns[i] = inverse ? 0u - own : own;
    }
  }

 private:
  FB_DEVICE int Pair(int i) const {
    return (i / kSize * lanes_ + (Lane() & (lanes_ - 1))) * kSize + i % kSize;
  }

  // Calls `f(vector in memory, half, index of its first pair)`.
  template <class F>
  FB_DEVICE void ForEachRun(const Array& array, int group, int64_t first, bool wanted, F f) const {
    VisitFloat(array.dtype, [&]<class T>(T) {
      T* const head = array.Group<T>(group) + first;
#pragma unroll
      for (int i = 0; i < kPairs; i += kSize) {
        if (!wanted || Pair(i) >= half_) continue;
        f(*reinterpret_cast<Vector<T, kSize>*>(head + Pair(i)), 0, i);
        f(*reinterpret_cast<Vector<T, kSize>*>(head + half_ + Pair(i)), 1, i);
      }
    });
  }

  int half_, lanes_;
};

using Vectors = HeadShare<8, 1>;
using Scalars = HeadShare<1, 4>;

template <int kPairs>
FB_DEVICE void FindRotations(Rotation (&rotations)[kPairs], int position,
                             const uint32_t (&turns)[kPairs], bool exact) {
  if (exact) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) rotations[i] = Rotation::At<false>(position, turns[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) rotations[i] = Rotation::At<true>(position, turns[i]);
  }
}

template <int kPairs>
FB_DEVICE void Rotate(float (&x)[2][kPairs], const Rotation (&rotations)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) rotations[i].Apply(x[0][i], x[1][i]);
}

template <class Share>
__global__ void __launch_bounds__(32 * kWarps)
    RopeKernel(NextKernel next, const __grid_constant__ RopeParams p, const Share share,
               int group_blocks) {
  const Rotary& rotary = p.rotary;
  const int group = blockIdx.x / group_blocks, rows = RowCount(p.row_count, group, p.rows);
  // In place, the heads that pass through are already where they belong.
  const int heads = p.x.data == p.out.data ? rotary.rotated_heads : p.heads;
  uint32_t turns[Share::kPairs];
  share.LoadTurns(turns, rotary, p.inverse);
  next.Release();
  WaitForPreviousKernel();

  for (int row = blockIdx.x % group_blocks * kWarps + Warp(); row < rows;
       row += group_blocks * kWarps) {
    Rotation rotations[Share::kPairs];
    FindRotations(rotations, rotary.positions.Group<const int>(group)[row], turns,
                  p.out.dtype == DType::kFloat32);
    for (int first_head = 0; first_head < heads; first_head += share.HeadsPerPass()) {
      const int head = first_head + share.HeadInPass();
      const bool rotates = head < rotary.rotated_heads;
      const int64_t first = (int64_t{row} * p.heads + head) * rotary.head_size;
      typename Share::Values x, gamma;
      share.Load(x, p.x, group, first, head < heads);
      if (rotary.gamma && first_head < rotary.rotated_heads) {
        share.Load(gamma, rotary.gamma, group, int64_t{head} * rotary.gamma_stride, rotates);
        const float scale = share.InverseRms(x, rotary.epsilon);
        if (rotates) Share::ForEach([&](int half, int i) { x[half][i] *= scale * gamma[half][i]; });
      }
      if (rotates) Rotate(x, rotations);
      share.Store(x, p.out, group, first, head < heads);
    }
  }
}

// A warp takes every `slices`-th token. `partials` is float32 [slices, rotated_heads, head_size].
template <class Share>
__global__ void __launch_bounds__(32 * kWarps)
    RopeBackwardKernel(const __grid_constant__ RopeBackwardParams params, const Share share,
                       int group_blocks, int slices, const Array partials) {
  const RopeParams& p = params.forward;
  const Rotary& rotary = p.rotary;
  const int group = blockIdx.x / group_blocks, rows = RowCount(p.row_count, group, p.rows);
  const int warp = blockIdx.x % group_blocks * kWarps + Warp();
  const int passes = CeilDiv(p.heads, share.HeadsPerPass()), slice = warp / passes;
  const int head = warp % passes * share.HeadsPerPass() + share.HeadInPass();
  const bool rotates = head < rotary.rotated_heads;
  const bool exact =
      (params.d_x && params.d_x.dtype == DType::kFloat32) || params.d_out.dtype == DType::kFloat32;
  uint32_t turns[Share::kPairs];
  share.LoadTurns(turns, rotary, true);
  WaitForPreviousKernel();
  if (slice >= slices) return;

  typename Share::Values gamma, d_gamma = {};
  share.Load(gamma, rotary.gamma, group, int64_t{head} * rotary.gamma_stride, rotates);
  for (int row = slice; row < rows; row += slices) {
    const int64_t first = (int64_t{row} * p.heads + head) * rotary.head_size;
    typename Share::Values x, d;
    share.Load(x, p.x, group, first, rotates);
    share.Load(d, params.d_out, group, first, head < p.heads);
    Rotation rotations[Share::kPairs];
    FindRotations(rotations, rotary.positions.Group<const int>(group)[row], turns, exact);
    const float scale = share.InverseRms(x, rotary.epsilon);
    if (rotates) {
      Rotate(d, rotations);
      Share::ForEach([&](int half, int i) {
        x[half][i] *= scale;
        d_gamma[half][i] += d[half][i] * x[half][i];
        d[half][i] *= gamma[half][i];
      });
    }
    const float projection = share.MeanProduct(d, x);
    if (rotates) {
      Share::ForEach(
          [&](int half, int i) { d[half][i] = scale * (d[half][i] - x[half][i] * projection); });
    }
    if (params.d_x) share.Store(d, params.d_x, group, first, head < p.heads);
  }
  const int64_t first = (int64_t{slice} * rotary.rotated_heads + head) * rotary.head_size;
  share.Store(d_gamma, partials, group, first, rotates);
}

template <class Share>
void LaunchRope(const RopeParams& p, Context& context) {
  const int group_blocks =
      std::min(CeilDiv(p.rows, kWarps), CeilDiv(32 * context.gpu().multiprocessors, p.groups));
  Launch(context, RopeKernel<Share>, {int64_t{p.groups} * group_blocks, 32 * kWarps}, p,
         Share(p.rotary.head_size), group_blocks);
}

template <class Share>
void LaunchRopeBackward(const RopeBackwardParams& params, Context& context) {
  const RopeParams& p = params.forward;
  const Share share(p.rotary.head_size);
  const int passes = CeilDiv(p.heads, share.HeadsPerPass());
  // Sixteen warps fill a multiprocessor's registers.
  auto slices_for = [&](int sms) -> int {
    const int64_t warps = 16 * std::min(sms, kMostMultiprocessors);
    return std::clamp<int64_t>(warps / p.groups / passes, 1, p.rows);
  };
  const int slices = slices_for(context.gpu().multiprocessors);
  const int64_t size = int64_t{p.rotary.rotated_heads} * p.rotary.head_size;
  Array partials =
      context.ScratchArray(p.groups, slices_for(kMostMultiprocessors) * size, DType::kFloat32);
  partials.group_stride = slices * size;
  const int group_blocks = CeilDiv(slices * passes, kWarps);
  Launch(context, RopeBackwardKernel<Share>, {int64_t{p.groups} * group_blocks, 32 * kWarps},
         params, share, group_blocks, slices, partials);
  // A gamma that the heads share also sums over them.
  const int64_t gamma_size = p.rotary.gamma_stride ? size : p.rotary.head_size;
  AddUp({{static_cast<float*>(partials.data), p.groups, slices * size / gamma_size, gamma_size,
          params.d_gamma}},
        context);
}

bool Vectorizes(const RopeParams& p, const Gpu&) {
  return p.rotary.head_size % 16 == 0 && p.x.IsAligned() && p.out.IsAligned() &&
         p.rotary.gamma.IsAligned();
}

bool BackwardVectorizes(const RopeBackwardParams& p, const Gpu& gpu) {
  return Vectorizes(p.forward, gpu) && p.d_out.IsAligned() && p.d_x.IsAligned();
}

}  // namespace

const Table<RopeParams>& RopeKernels() {
  static const Table<RopeParams> table{
      {{"rope_vector", kFloatDTypes, 75, kAnyLaterSm}, LaunchRope<Vectors>, Vectorizes},
      {{"rope_scalar", kFloatDTypes, 75, kAnyLaterSm}, LaunchRope<Scalars>}};
  return table;
}

const Table<RopeBackwardParams>& RopeBackwardKernels() {
  static const Table<RopeBackwardParams> table{
      {{"rope_backward_vector", kFloatDTypes, 75, kAnyLaterSm},
       LaunchRopeBackward<Vectors>,
       BackwardVectorizes},
      {{"rope_backward_scalar", kFloatDTypes, 75, kAnyLaterSm}, LaunchRopeBackward<Scalars>}};
  return table;
}

}  // namespace fb
