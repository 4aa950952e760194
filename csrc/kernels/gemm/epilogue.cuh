// The element-wise part of the epilogue, which all GEMM kernels share.
#pragma once

#include "kernels/device/activation.cuh"
#include "kernels/device/fragments.cuh"
#include "kernels/device/quantize.cuh"
#include "kernels/gemm/gemm.h"

namespace fb {

// A thread's results: kStrips strips of 16 rows by kColumns columns.
template <int kStrips, int kColumns, class Value = float>
struct Accumulator {
  static constexpr int kValues = kColumns / 2;
  static constexpr int kRows = 2 * kStrips;
  Value values[kStrips][kValues];

  // Which of the thread's kRows rows a value is in.
  FB_DEVICE static constexpr int Row(int strip, int i) { return 2 * strip + RowHalf(i); }

  // Calls `f(value, strip, i)`, column by column.
  template <class F>
  FB_DEVICE void ForEach(F f) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) f(values[strip][i], strip, i);
    }
  }

  template <class Sums>
  FB_DEVICE void Convert(const Sums& sums) {
    ForEach([&](float& x, int strip, int i) { x = ToFloat(sums.values[strip][i]); });
  }

  template <class RowScale>
  FB_DEVICE void ScaleRows(RowScale scale) {
    ForEach([&](float& x, int strip, int i) { x *= scale(Row(strip, i)); });
  }

  // scale(i) * value + bias(i), where both are those of the i-th value's column.
  template <class ColumnScale, class Bias>
  FB_DEVICE void Scale(ColumnScale scale, Bias bias) {
    ForEach([&](float& x, int, int i) { x = fmaf(scale(i), x, bias(i)); });
  }

  // The Hadamard transform's butterflies. A thread holds all the columns that they mix.
  FB_DEVICE void ApplyHadamard() {
#pragma unroll
    for (int first = 0; first < kValues; first += 32) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int round = 0; round < 4; ++round) {
          const int step = round == 0 ? 1 : 2 << round;
#pragma unroll
          for (int i = first; i < first + 32; ++i) {
            if (!(i & step)) Butterfly(values[strip][i], values[strip][i + step]);
          }
        }
      }
    }
  }

  // With kFast it is accurate to the rounding of a 16-bit result, or with `coarse` of an 8-bit one.
  template <bool kFast>
  FB_DEVICE void Activate(Activation activation, bool coarse = false) {
    using F = Activations<kFast>;
    coarse &= activation == Activation::kGelu;
    switch (coarse ? Activation::kGeluTanh : activation) {
      case Activation::kNone:
        return;
      case Activation::kGelu:
        return ForEach([](float& x, int, int) { x = F::Gelu(x); });
      case Activation::kGeluTanh:
        return ForEach([&](float& x, int, int) { x = F::GeluTanh(x, coarse); });
      case Activation::kRelu:
        return ForEach([](float& x, int, int) { x = F::Relu(x); });
      case Activation::kSilu:
        return ForEach([](float& x, int, int) { x = F::Silu(x); });
      case Activation::kTanh:
        return ForEach([](float& x, int, int) { x = F::Tanh(x); });
    }
  }
};

// Returns alpha times the activation's ArgumentScale.
FB_DEVICE float Alpha(const GemmParams& p, int group) {
  return ArgumentScale(p.activation) * (p.alpha ? *p.alpha.Group<const float>(group) : 1.f);
}

// Returns beta, or 0 if c must not be read.
FB_DEVICE float Beta(const GemmParams& p, int group) {
  return !p.c ? 0.f : p.beta ? *p.beta.Group<const float>(group) : 1.f;
}

// A per-column parameter at each `column(j)`. It is 0 if absent, and past the last column.
template <int N, class Column>
FB_DEVICE void LoadColumns(float (&values)[N], const Array& array, int group, int columns,
                           Column column) {
  VisitFloat(array.dtype, [&]<class T>(T) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      values[j] =
          float(array && column(j) < columns ? array.Group<const T>(group)[column(j)] : T(0.f));
    }
  });
}

}  // namespace fb
