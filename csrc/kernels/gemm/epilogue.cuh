// The element-wise part of the epilogue, which all GEMM kernels share.
#pragma once

#include "kernels/device/activation.cuh"
#include "kernels/device/fragments.cuh"
#include "kernels/device/quantize.cuh"
#include "kernels/device/rotary.cuh"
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
    if (coarse && activation == Activation::kSilu) {
      return ForEach([](float& x, int, int) { x = F::CoarseSilu(x); });
    }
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

  // activation(first half) * second half. Both have been multiplied by the ArgumentScale.
  FB_DEVICE auto Gate(Activation activation, bool coarse) const {
    Accumulator<kStrips, kColumns / 2> out;
    out.Convert(*this);
    out.template Activate<true>(activation, coarse);
    const float unscale = ArgumentScale(activation) == 1 ? 1 : 2;
    out.ForEach([&](float& x, int strip, int i) { x *= unscale * values[strip][kValues / 2 + i]; });
    return out;
  }

  // Whether Rotate takes heads of this size.
  FB_HOST_DEVICE static constexpr bool HoldsHeads(int size) {
    return (size == 32 || size == 64 || size == 128) && kColumns % size == 0;
  }

  // Applies a Rotary to whole heads from `first_column` on. `position(row)` is that of one of the
  // thread's rows, and `gamma(i)` belongs to the i-th value's column.
  template <int kHeadSize = 32, class Position, class Gamma>
  FB_DEVICE void Rotate(const Rotary& rotary, int first_column, Position position, Gamma gamma) {
    if constexpr (HoldsHeads(2 * kHeadSize)) {
      if (rotary.head_size > kHeadSize) {
        return Rotate<2 * kHeadSize>(rotary, first_column, position, gamma);
      }
    }
    constexpr int kHead = kHeadSize / 2, kHalf = kHead / 2;  // In a thread's values.
    const int end = (rotary.rotated_heads - first_column / kHeadSize) * kHead;
    if (end <= 0) return;
#pragma unroll
    for (int head = 0; head < kValues; head += kHead) {
      if (rotary.gamma && head < end) NormalizeHead<kHead>(head, rotary.epsilon, gamma);
    }
    int positions[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) positions[r] = position(r);
#pragma unroll
    for (int j = 0; j < kHalf * kStrips; ++j) {
      const int i = j / kStrips, strip = j % kStrips;
      const auto rotation =
          Rotation::At<true>(positions[Row(strip, i)], rotary.turns[StripColumn(i)]);
#pragma unroll
      for (int head = 0; head < kValues; head += kHead) {
        if (head < end) rotation.Apply(values[strip][head + i], values[strip][head + i + kHalf]);
      }
    }
  }

  // The RMS norm of the head that a thread has kHead values of, from `first` on, in each strip.
  template <int kHead, class Gamma>
  FB_DEVICE void NormalizeHead(int first, float epsilon, Gamma gamma) {
    float scales[kRows] = {};
    ForEach([&](float x, int strip, int i) {
      if (first <= i && i < first + kHead) scales[Row(strip, i)] += x * x;
    });
#pragma unroll
    for (float& x : scales) x = rsqrtf(LaneSum<4>(x) * (0.5f / kHead) + epsilon);
#pragma unroll
    for (int j = 0; j < kHead / 2; ++j) {
      const int i = first + j / 2 * 4 + j % 2;
      const float own = gamma(i);
#pragma unroll
      for (int r = 0; r < kRows; ++r) values[r / 2][i + r % 2 * 2] *= scales[r] * own;
    }
  }
};

// Where the gamma of a head's norm has the entry for a column. Past the rotated heads, it has none.
FB_DEVICE int HeadGammaIndex(const Rotary& rotary, int column) {
  const int head = column >> (__ffs(rotary.head_size) - 1);
  return head < rotary.rotated_heads
             ? head * rotary.gamma_stride + (column & (rotary.head_size - 1))
             : kMaxExtent;
}

// Stores the scales of a thread's rows, `row_of(r)`, if its results start at column 0.
template <int kRows, class RowOf>
FB_DEVICE void StoreRowScales(const GemmParams& p, const float (&scales)[kRows], int group,
                              int first_column, RowOf row_of) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first_column == 0 && Lane() % 4 == 0 && row_of(r) < p.m) {
      p.quantized.row_scales.Group<float>(group)[row_of(r)] = scales[r];
    }
  }
}

// Rounds rows to int8 after ApplyHadamard, and stores them with their scales. Their columns are
// permuted so that a thread's 16 values are adjacent, and need no staging.
template <int kStrips, int kColumns, class RowOf>
FB_DEVICE void StoreHadamardRows(const GemmParams& p, Accumulator<kStrips, kColumns>& acc,
                                 const float (&scales)[2 * kStrips], int group, int first_column,
                                 RowOf row_of) {
  acc.ScaleRows([&](int row) { return InverseScale(p.quantized, scales[row]); });
#pragma unroll
  for (int r = 0; r < 2 * kStrips; ++r) {
    int8_t* const to = p.quantized.Group<int8_t>(group) + int64_t{row_of(r)} * p.n + first_column;
#pragma unroll
    for (int column = 0; column < kColumns; column += 64) {
      uint32_t words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const float* c = acc.values[r / 2] + column / 2 + r % 2 * 2 + w % 2 * 16 + w / 2 * 4;
        words[w] = PackBytes<int8_t>(c[0], c[1], PackBytes<int8_t>(c[8], c[9]));
      }
      if (row_of(r) < p.m && first_column + column < p.n) {
        reinterpret_cast<uint4*>(to + column)[Lane() % 4] = {words[0], words[1], words[2],
                                                             words[3]};
      }
    }
  }
  StoreRowScales(p, scales, group, first_column, row_of);
}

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
