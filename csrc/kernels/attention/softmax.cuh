// The online softmax of a warp's strip of 16 queries, which all attention kernels share.
#pragma once

#include "kernels/attention/work.cuh"

namespace fb {

// kExact asks for the accuracy of a float32 result, not of a 16-bit one.
template <bool kExact>
class Softmax {
 public:
  // A weight is 2^(log2_scale * score).
  FB_DEVICE explicit Softmax(float log2_scale) : log2_scale_(log2_scale) {}

  // Turns a tile's scores into weights, relative to the largest score so far.
  template <int N>
  FB_DEVICE void Weigh(float (&scores)[N]) {
    float offset[2], shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top[2] = {top_[half], -INFINITY};
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (RowHalf(i) == half) top[i % 2] = fmaxf(top[i % 2], scores[i]);
      }
      const float new_top = LaneMax<4>(fmaxf(top[0], top[1]));
      shift[half] = new_top == -INFINITY ? 0 : new_top;
      decay_[half] = Exp2((top_[half] - shift[half]) * log2_scale_);
      offset[half] = shift[half] * log2_scale_;
      top_[half] = new_top;
    }
    // Subtracting the offset in the same instruction as scaling is cheaper, but its rounding error
    // lands in the exponent. That matters only for huge scores.
    if (kExact || fmaxf(fabsf(offset[0]), fabsf(offset[1])) > 1024) {
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] -= shift[RowHalf(i)];
      offset[0] = offset[1] = 0;
    }
    total_[0] *= decay_[0], total_[1] *= decay_[1];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = Exp2(fmaf(scores[i], log2_scale_, -offset[RowHalf(i)]));
      total_[RowHalf(i)] += scores[i];
    }
  }

  // Brings the sum over earlier tiles to the scale of the last weights.
  template <int N>
  FB_DEVICE void Rescale(float (&out)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] *= decay_[RowHalf(i)];
  }

  // Normalises the strip that starts at `row` of the item's tile, and writes its log-sum-exp.
  template <int N>
  FB_DEVICE void Finish(float (&out)[N], const AttentionParams& p, const WorkItem& item, int row) {
    float factor[2];
    bool blind[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      const float total = LaneSum<4>(total_[half]);
      blind[half] = total == 0 || own >= item.queries;
      factor[half] = kExact ? 1 / total : __fdividef(1, total);
      if (p.lse && own < item.rows && Lane() % 4 == 0) {
        const int64_t token = item.origin + item.first + own;
        p.lse.Group<float>(item.group)[token * p.heads + item.head] =
            blind[half] ? -INFINITY : top_[half] * (log2_scale_ * 0.69314718f) + __logf(total);
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = blind[RowHalf(i)] ? 0 : out[i] * factor[RowHalf(i)];
  }

 private:
  const float log2_scale_;
  float top_[2] = {-INFINITY, -INFINITY};
  float total_[2] = {};  // This lane's part.
  float decay_[2];
};

}  // namespace fb
