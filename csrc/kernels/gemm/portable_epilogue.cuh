// The portable GEMM's epilogue: what a warp does with its part of a tile.
#pragma once

#include "kernels/device/strip_store.cuh"
#include "kernels/device/warp_mma.cuh"
#include "kernels/gemm/epilogue.cuh"

namespace fb::portable_gemm {

// A call with a transposed floating-point operand has no activation, and no other multiplies by c.
template <class Loop, bool kMayActivate>
class Epilogue {
  using T = typename Loop::T;
  static constexpr int kRows = Loop::kWarpRows, kColumns = Loop::kWarpColumns;
  using Strip = Accumulator<1, kColumns>;
  static_assert(kRows <= 64 && kColumns <= 64, "a lane holds the factors of two of each");

 public:
  // Comes before the main loop, which hides the latency of its loads.
  FB_DEVICE Epilogue(const GemmParams& p, int group, int first_row, int first_column, int rows)
      : p_(p), group_(group), first_row_(first_row), first_column_(first_column), rows_(rows) {
    auto column = [&](int j) { return first_column + 2 * Lane() + j; };
    LoadColumns(biases_, p.bias, group, p.n, column);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = first_row + Lane() + 32 * j;
      if constexpr (Byte<T>) {
        column_scales_[j] = p.b_scales.At(group, min(column(j), p.n - 1));
        row_scales_[j] = p.a_scales.At(group, min(row, rows - 1));
      }
      if (p.c && row < min(first_row + kRows, rows) && first_column < p.n) {
        const int64_t at = group * p.c.group_stride + row * p.c.stride + first_column;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(p.c.Group<char>(0) + at * SizeOf(p.c.dtype)));
      }
    }
  }

  FB_DEVICE void Finish(const typename Loop::Sums& sums) const {
    Accumulator<kRows / 16, kColumns> acc;
    acc.Convert(sums);
    if constexpr (Byte<T>) {
      float scales[kRows / 8];
#pragma unroll
      for (int j = 0; j < kRows / 8; ++j)
        scales[j] = __shfl_sync(kAllLanes, row_scales_[j / 4], j % 4 * 8 + Lane() / 4);
      acc.ScaleRows([&](int row) { return scales[row]; });
    }
    const float alpha = Alpha(p_, group_) * kSumScale<typename Loop::Mma>;
    float scales[kColumns / 4], biases[kColumns / 4];
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
      const int lane = j / 2 * 4 + Lane() % 4;
      scales[j] = Byte<T> ? __shfl_sync(kAllLanes, alpha * column_scales_[j % 2], lane) : alpha;
      biases[j] = __shfl_sync(kAllLanes, ArgumentScale(p_.activation) * biases_[j % 2], lane);
    }
    acc.Scale([&](int i) { return scales[i / 4 * 2 + i % 2]; },
              [&](int i) { return biases[i / 4 * 2 + i % 2]; });
    if constexpr (Loop::kAligned) {
      // In the common cases all strips go together, so that all of c loads at once.
      const bool is_gelu =
          kMayActivate && p_.activation == Activation::kGelu && p_.out.dtype != DType::kFloat32;
      const bool is_rare = p_.derivatives || (p_.Has(Stage::kActivate) && !is_gelu) ||
                           (Byte<T> && p_.c && SizeOf(p_.c.dtype) > 2);
      if (kMayActivate && is_rare) return FinishByStrip(acc);
      if (is_gelu) acc.template Activate<true>(Activation::kGelu);
      Combine(acc, first_row_);
      StoreResult(acc, first_row_);
    } else {
      FinishByStrip(acc);
    }
  }

 private:
  // A rolled loop: unrolled, the dispatch on activation and dtype would dominate the code's size.
  FB_DEVICE void FinishByStrip(Accumulator<kRows / 16, kColumns>& acc) const {
#pragma unroll 1
    for (int row = first_row_; row < min(first_row_ + kRows, rows_); row += 16) {
      Strip strip;
      strip.Convert(acc);
      if constexpr (kMayActivate) Activate(strip, row);
      Combine(strip, row);
      StoreResult(strip, row);
      acc.ForEach([&](float& x, int s, int i) {
        if (16 * (s + 1) < kRows) x = acc.values[s + 1][i];
      });
    }
  }

  template <int kStrips, class Out>
  FB_DEVICE void Store(const Accumulator<kStrips, kColumns>& acc, int row, Out* out,
                       int64_t stride) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip, row += 16) {
      StoreStrip<Loop::kAligned>(acc.values[strip], Loop::Staging(),
                                 out + row * stride + first_column_, stride, rows_ - row,
                                 p_.n - first_column_);
    }
  }

  FB_DEVICE void Activate(Strip& strip, int row) const {
    if constexpr (!Byte<T>) {
      if (p_.Has(Stage::kSaveDerivatives)) {
        Strip derivatives = strip;
        VisitActivation(p_.activation, [&]<Activation kActivation>() {
          using F = Activations<sizeof(T) == 2>;
          derivatives.ForEach(
              [](float& x, int, int) { x = F::template Derivative<kActivation>(x); });
        });
        Store(derivatives, row, p_.derivatives.Group<T>(group_), p_.derivatives.stride);
      }
    }
    if (!p_.Has(Stage::kActivate)) return;
    if (sizeof(T) <= 2 && p_.out.dtype != DType::kFloat32) {
      strip.template Activate<true>(p_.activation);
    } else {
      strip.template Activate<false>(p_.activation);
    }
  }

  // Adds c to the strips from `first_row` on, or multiplies them by it.
  template <int kStrips>
  FB_DEVICE void Combine(Accumulator<kStrips, kColumns>& acc, int first_row) const {
    const float beta = Beta(p_, group_);
    if (beta == 0) return;
    auto combine = [&]<class C>(C) {
      constexpr int kRun = Loop::kAligned ? 2 : 1;
      using Run = Vector<C, kRun>;
      const bool multiplies = !kMayActivate && p_.Has(Stage::kMultiply);
      const int own_column = first_column_ + StripColumn(0);
      const C* const c = p_.c.Group<const C>(group_) + own_column;
      // All loads come before their first use, so that they overlap.
      Run runs[kStrips][kColumns / 2 / kRun];
      acc.ForEach([&](float&, int strip, int i) {
        const int row = min(first_row + 16 * strip + StripRow(RowHalf(i)), rows_ - 1);
        const int column = i / 4 * 8 + i % 2;
        if (i % kRun == 0)
          runs[strip][i / kRun] = column < p_.n - own_column
                                      ? reinterpret_cast<const Run&>(c[row * p_.c.stride + column])
                                      : Run{};
      });
      acc.ForEach([&](float& x, int strip, int i) {
        const float own = runs[strip][i / kRun][i % kRun];
        x = multiplies ? x * own : x + beta * own;
      });
    };
    if constexpr (Byte<T> && kStrips > 1) {
      VisitHalf(p_.c.dtype, combine);
    } else if constexpr (Byte<T>) {
      VisitFloat(p_.c.dtype, combine);
    } else {
      combine(T{});
    }
  }

  template <int kStrips>
  FB_DEVICE void StoreResult(Accumulator<kStrips, kColumns>& acc, int row) const {
    if (const QuantizedOut& out = p_.quantized; Byte<T> && p_.Has(Stage::kQuantize)) {
      const float factor = InverseScale(out, out.scale.At(group_));
      acc.ForEach([&](float& x, int, int) { x *= factor; });
      VisitByte<std::conditional_t<FB_SM >= 89, Float8, PortableFloat8>>(
          out.dtype, [&]<class Out>(Out) { Store(acc, row, out.Group<Out>(group_), p_.n); });
    } else {
      VisitFloat(p_.out.dtype, [&]<class Out>(Out) {
        Store(acc, row, p_.out.Group<Out>(group_), p_.out.stride);
      });
    }
  }

  const GemmParams& p_;
  const int group_, first_row_, first_column_, rows_;
  float biases_[2], column_scales_[2], row_scales_[2];
};

}  // namespace fb::portable_gemm
