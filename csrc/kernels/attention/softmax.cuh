// The softmax of a warp's strip of 16 queries, which all attention kernels share.
//
// In floats it is online: when a tile raises the largest score, earlier sums are rescaled. Weights
// that were rounded to 8 bits cannot be, so for int8 the scores are first surveyed. That costs a
// second product of queries and keys, but no rescaling, and makes the tiles irrelevant.
#pragma once

#include "kernels/attention/work.cuh"
#include "kernels/device/fragments.cuh"

namespace fb {

// The scales of 8-bit arrays, kept from one item to the next since a load would delay each.
template <class T>
struct GroupScales {
  float scores = 1;  // Turns a product of queries and keys into a real one.
  float out = 1;     // Turns a mean of the values into the result.
  int group = -1;

  FB_DEVICE void Update(const AttentionParams& p, int of_group) {
    if (of_group == group) return;
    group = of_group;
    out = __fdividef(1, p.out_scale.At(group)) * p.dropout.scale;
    if constexpr (Byte<T>) {
      // It must not underflow to 0, which would turn hidden scores into NaN.
      scores = MaxKeepingNan(p.query_scale.At(group) * p.key_scale.At(group), 1e-30f);
      // Integer weights cannot carry NaN to the result.
      out *= isnan(scores) ? NAN : p.value_scale.At(group);
    }
  }
};

template <class T>
class Softmax {
  static constexpr bool kExact = sizeof(T) == 4, kInteger = Byte<T>;

 public:
  // A weight is 2^(log2_scale * score). Very many keys get fewer steps, so that sums fit in int32.
  FB_DEVICE Softmax(float log2_scale, int keys) : log2_scale_(log2_scale) {
    if (!kInteger) return;
    log2_steps_ = keys <= (1 << 24) / 255 ? kLog2Of255 : __log2f(max((1 << 24) / keys, 1));
  }

  // Takes note of a tile's largest scores.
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

  // Ends a survey. Integer scores that were all hidden count as minus infinity.
  template <class Score>
  FB_DEVICE void Settle() {
#pragma unroll
    for (float& top : top_) {
      top = LaneMax<4>(top);
      if (std::is_integral_v<Score> && top == kHiddenInteger) top = -INFINITY;
    }
  }

  // Turns a tile's scores into weights, relative to the largest score so far. In int8 that must be
  // settled, and kConverted says that the scores were masked as integers.
  template <bool kConverted = false, int N>
  FB_DEVICE void Weigh(float (&scores)[N]) {
    const float old_top[2] = {top_[0], top_[1]};
    if (!kInteger) Survey(scores), Settle<float>();
    float offset[2], shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shift[half] = top_[half] == -INFINITY ? 0 : top_[half];
      if (!kInteger) decay_[half] = Exp2((old_top[half] - shift[half]) * log2_scale_);
      offset[half] = shift[half] * log2_scale_;
    }
    // Subtracting the offset in the same instruction as scaling is cheaper, but its rounding error
    // lands in the exponent. That matters only for huge scores. Hidden integers need the slow way
    // only under a scale so tiny that they would keep some weight.
    if (kExact || fmaxf(fabsf(offset[0]), fabsf(offset[1])) > 1024 ||
        (kConverted && log2_scale_ < 1e-8f)) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        scores[i] =
            kConverted && scores[i] == kHiddenInteger ? -INFINITY : scores[i] - shift[RowHalf(i)];
      }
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

  // Normalises the strip that starts at `row` of the item's tile, and writes its statistics.
  template <int N>
  FB_DEVICE void Finish(const Sum<T> (&sums)[N], float (&out)[N], float out_scale,
                        const AttentionParams& p, const WorkItem& item, int row) const {
    float total[2], factor[2];
    bool blind[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] = LaneSum<4>(ToFloat(total_[half]));
      const bool no_key = (total[half] == 0) & !(kInteger && isnan(out_scale));
      blind[half] = no_key | (row + StripRow(half) >= item.queries);
      factor[half] = kExact ? out_scale / total[half] : out_scale * Reciprocal(total[half]);
      if (kInteger) factor[half] = blind[half] ? 0 : factor[half];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // Floats may hold NaN, which a factor of 0 would not remove.
      out[i] = !kInteger && blind[RowHalf(i)] ? 0 : ToFloat(sums[i]) * factor[RowHalf(i)];
    }
    if (!(p.lse || p.statistics) || Lane() % 4) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      if (own >= item.rows) break;
      const int64_t at = int64_t{item.origin + item.first + own} * p.heads + item.head;
      // Scores that are already scaled stay exact, since a bias may make them huge.
      const float top = log2_scale_ == kLog2E ? top_[half] : top_[half] * (log2_scale_ * kLn2);
      const float log2_total = __log2f(total[half]) - log2_steps_;
      if (p.lse)
        p.lse.Group<float>(item.group)[at] = blind[half] ? -INFINITY : top + log2_total * kLn2;
      if (p.statistics) {
        reinterpret_cast<float2*>(p.statistics.Group<float>(item.group))[at] =
            blind[half] ? float2{0, INFINITY} : float2{top, log2_total};
      }
    }
  }

 private:
  static constexpr float kLn2 = 0.69314718f, kLog2Of255 = 7.99435344f, kHiddenInteger = -0x1p31f;

  const float log2_scale_;
  float log2_steps_ = 0;
  float top_[2] = {-INFINITY, -INFINITY};
  Sum<T> total_[2] = {};  // This lane's part.
  float decay_[2];
};

}  // namespace fb
