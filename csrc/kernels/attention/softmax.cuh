// The softmax of a warp's strip of 16 queries, which all attention kernels share.
//
// In floats it is online: when a tile raises the largest score, earlier sums are rescaled. Weights
// that were rounded to 8 bits cannot be, so for int8 the scores are first surveyed. That costs a
// second product of queries and keys, but no rescaling, and the result does not depend on the tiles.
#pragma once

#include "kernels/attention/work.cuh"
#include "kernels/common/fragments.cuh"

namespace fb {

template <class T>
class Softmax {
  static constexpr bool kExact = sizeof(T) == 4, kInteger = Byte<T>;

 public:
  // A weight is 2^(log2_scale * score). Very many keys get fewer steps, so that sums fit in int32.
  FB_DEVICE Softmax(float log2_scale, int keys)
      : log2_scale_(log2_scale) {
    if (kInteger) log2_steps_ = keys <= (1 << 24) / 255 ? 7.99435344f : __log2f(max((1 << 24) / keys, 1));
  }

  // Takes note of a tile's largest scores. A call of Weigh that may raise them must follow.
  template <class Score, int N>
  FB_DEVICE void Survey(const Score (&scores)[N]) {
    using Signed = std::conditional_t<std::is_integral_v<Score>, int, float>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Signed top[2] = {Signed(scores[2 * half]), Signed(scores[2 * half + 1])};
#pragma unroll
      for (int i = 4; i < N; ++i) {
        if (RowHalf(i) == half) top[i % 2] = max(top[i % 2], Signed(scores[i]));
      }
      top_[half] = fmaxf(top_[half], max(top[0], top[1]));
    }
  }

  // Turns a tile's scores into weights, relative to the largest score so far.
  template <int N>
  FB_DEVICE void Weigh(float (&scores)[N], bool may_raise = true) {
    const float old_top[2] = {top_[0], top_[1]};
    if (may_raise) Survey(scores);
    float offset[2], shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (may_raise) top_[half] = LaneMax<4>(top_[half]);
      shift[half] = top_[half] == -INFINITY ? 0 : top_[half];
      if (!kInteger) decay_[half] = Exp2((old_top[half] - shift[half]) * log2_scale_);
      offset[half] = shift[half] * log2_scale_;
    }
    // Subtracting the offset in the same instruction as scaling is cheaper, but its rounding error
    // lands in the exponent. That matters only for huge scores.
    if (kExact || fmaxf(fabsf(offset[0]), fabsf(offset[1])) > 1024) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] -= shift[RowHalf(i)];
      offset[0] = offset[1] = 0;
    }
    if (!kInteger) total_[0] *= decay_[0], total_[1] *= decay_[1];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float constant = kInteger ? log2_steps_ - offset[RowHalf(i)] : -offset[RowHalf(i)];
      scores[i] = Exp2(fmaf(scores[i], log2_scale_, constant));
      if (!kInteger) total_[RowHalf(i)] += scores[i];
    }
  }

  // Takes note of weights as PackWeights has rounded them.
  FB_DEVICE void Count(const uint32_t* packed) {
    if constexpr (kInteger) {
#pragma unroll
      for (int i = 0; i < 4; ++i) total_[i % 2] = __dp4a(packed[i], 0x01010101u, total_[i % 2]);
    }
  }

  // Brings the sum over earlier tiles to the scale of the last weights.
  template <int N>
  FB_DEVICE void Rescale(Sum<T> (&sums)[N]) const {
    if constexpr (!kInteger) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] *= decay_[RowHalf(i)];
    }
  }

  // Normalises the strip that starts at `row` of the item's tile, and writes its log-sum-exp.
  template <int N>
  FB_DEVICE void Finish(const Sum<T> (&sums)[N], float (&out)[N], const AttentionParams& p,
                        const WorkItem& item, int row) const {
    const float value_scale = kInteger ? p.value_scale.At(item.group) : 1;
    const float out_scale = p.out_scale.At(item.group);
    const bool lost = kInteger && isnan(p.query_scale.At(item.group) * p.key_scale.At(item.group));
    float factor[2];
    bool blind[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      const float total = LaneSum<4>(ToFloat(total_[half]));
      // Integer weights cannot be NaN, so scales that are must not look like having no key.
      blind[half] = (total == 0 && !lost) || own >= item.queries;
      factor[half] = kExact ? 1 / (total * out_scale) : __fdividef(value_scale, total * out_scale);
      if (p.lse && own < item.rows && Lane() % 4 == 0) {
        const int64_t token = item.origin + item.first + own;
        p.lse.Group<float>(item.group)[token * p.heads + item.head] =
            blind[half] ? -INFINITY
                        : top_[half] * (log2_scale_ * kLn2) + (__logf(total) - log2_steps_ * kLn2);
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      out[i] = blind[RowHalf(i)] ? 0 : ToFloat(sums[i]) * factor[RowHalf(i)];
    }
  }

 private:
  static constexpr float kLn2 = 0.69314718f;

  const float log2_scale_;
  float log2_steps_ = 0;
  float top_[2] = {-INFINITY, -INFINITY};
  Sum<T> total_[2] = {};  // This lane's part.
  float decay_[2];
};

}  // namespace fb
