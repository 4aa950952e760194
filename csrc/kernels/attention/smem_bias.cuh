// Prefetches a warp's strip of the bias and the mask into shared memory, one tile ahead. Unlike
// RegisterBias, it reads whole cache lines and holds no registers while the loads are in flight.
#pragma once

#include "kernels/attention/per_score.cuh"
#include "kernels/device/tile_copy.cuh"
#include "kernels/device/warp_mma.cuh"

namespace fb {

// Used by kernels whose Masking has kStagesBias.
template <int kKeys>
class alignas(16) SmemBias {
 public:
  // Entries outside the arrays are zero.
  FB_DEVICE void Load(const AttentionParams& p, const WorkItem& item, int query, int key) {
    auto copy = [&]<class T>(T* to, const PerScore& from) {
      CopyTile<Generation<80>, false, 32, 16, kKeys>(
          to, HeadOf<T>(from, item) + query * from.query_stride + key, from.query_stride,
          p.key_tokens - key, [&](int row) { return query + row < p.tokens; });
    };
    __syncwarp();
    if (p.bias) SizeOf(p.bias.dtype) == 2 ? copy(halves_, p.bias) : copy(floats_, p.bias);
    if (p.mask) copy(Mask(), p.mask);
    CommitCopies<Generation<80>>();
  }

  // Scales the scores, adds the bias, and sets masked scores to minus infinity.
  FB_DEVICE void Apply(float (&scores)[kKeys / 2], const AttentionParams& p) {
    cute::cp_async_wait<0>();
    __syncwarp();
    auto add = [&](int i, float2 bias) {
      scores[i] = fmaf(scores[i], p.scale, bias.x);
      scores[i + 1] = fmaf(scores[i + 1], p.scale, bias.y);
    };
    if (!p.bias) {
      ForEachPair([&](int i) { add(i, {}); });
    } else if (SizeOf(p.bias.dtype) == 4) {
      ForEachPair([&](int i) { add(i, Pair<float2>(floats_, i)); });
    } else {
      VisitHalf(p.bias.dtype, [&]<class T>(T) {
        ForEachPair([&](int i) { add(i, Unpack<T>(Pair<uint32_t>(halves_, i))); });
      });
    }
    if (!p.mask) return;
    ForEachPair([&](int i) {
      const uint16_t visible = Pair<uint16_t>(Mask(), i);
      scores[i] = visible & 0xff ? scores[i] : -INFINITY;
      scores[i + 1] = visible & 0xff00 ? scores[i + 1] : -INFINITY;
    });
  }

 private:
  template <class T>
  static constexpr int kSize = 16 * Pitch<T>(kKeys);
  static_assert(2 * kSize<uint16_t> + kSize<uint8_t> <= 4 * kSize<float>);

  FB_DEVICE uint8_t* Mask() { return reinterpret_cast<uint8_t*>(halves_ + kSize<uint16_t>); }

  template <class F>
  FB_DEVICE static void ForEachPair(F f) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) f(i);
  }

  // The entries of a lane's scores i and i + 1.
  template <class Both, class T>
  FB_DEVICE static Both Pair(const T* strip, int i) {
    return reinterpret_cast<const Both&>(
        strip[StripRow(RowHalf(i)) * Pitch<T>(kKeys) + StripColumn(i)]);
  }

  union {
    float floats_[kSize<float>];
    uint16_t halves_[2 * kSize<float>];  // The mask follows the bias.
  };
};

template <>
class SmemBias<0> {};

}  // namespace fb
