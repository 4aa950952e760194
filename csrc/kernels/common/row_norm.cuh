// One kernel that normalises rows, whatever they are made from.
//
// A warp or a block takes a row and holds it in registers as floats, so memory is read once and
// the variance comes from centred values. A row too wide for that is read three times instead.
//
// A Source supplies the rows. It has Params with `norm`, `dtype()` and `InputsAreAligned()`, and
//   template <class T, class Shape> static void Add(params, group, row, Segment<Shape>& z);
// which adds the row's values, from inputs of type T, to a segment of zeros.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/common/registry.h"
#include "kernels/common/row_norm.h"

namespace fb {

inline constexpr int kRowNormThreads = 128;

template <int kThreadsPerRow, int kVectorSize, int kVectorsPerThread, bool kAnyWidth>
struct RowShape {
  static constexpr int kThreads = kThreadsPerRow, kSize = kVectorSize, kCount = kVectorsPerThread;
  static constexpr int kColumns = kThreads * kSize * kCount;
  static constexpr bool kLoops = kAnyWidth;
};

// One thread's share of Shape::kColumns consecutive columns of a row.
template <class Shape>
struct Segment {
  int first, width;
  float values[Shape::kCount][Shape::kSize];

  FB_DEVICE int Column(int i) const {
    return first + (i * Shape::kThreads + threadIdx.x % Shape::kThreads) * Shape::kSize;
  }

  template <class F>
  FB_DEVICE void ForEach(F f) {
#pragma unroll
    for (int i = 0; i < Shape::kCount; ++i) {
#pragma unroll
      for (int j = 0; j < Shape::kSize; ++j) f(values[i][j], i, j);
    }
  }

  template <class T>
  struct Loaded {
    Vector<T, Shape::kSize> vectors[Shape::kCount];
  };

  // Zeros past the width, or for a null row. Separate from its use, so that loads can overlap.
  template <class T>
  FB_DEVICE Loaded<T> Load(const T* row) const {
    Loaded<T> loaded = {};
#pragma unroll
    for (int i = 0; i < Shape::kCount; ++i) {
      if (row && Column(i) < width) {
        loaded.vectors[i] = *reinterpret_cast<const Vector<T, Shape::kSize>*>(row + Column(i));
      }
    }
    return loaded;
  }

  template <class T>
  FB_DEVICE void Add(const Loaded<T>& loaded) {
    ForEach([&](float& z, int i, int j) { z += loaded.vectors[i][j]; });
  }

  // Calls `f(z, parameter)` for each column.
  template <class F>
  FB_DEVICE void Combine(const Array& parameters, int group, F f) {
    VisitFloat(parameters.dtype, [&]<class T>(T) {
      const Loaded<T> loaded = Load(parameters.Group<const T>(group));
      ForEach([&](float& z, int i, int j) { f(z, loaded.vectors[i][j]); });
    });
  }

  FB_DEVICE void Store(const Array& array, int group, int row) const {
    VisitFloat(array.dtype, [&]<class T>(T) {
      using V = Vector<T, Shape::kSize>;
      T* out = array.Group<T>(group) + int64_t{row} * width;
#pragma unroll
      for (int i = 0; i < Shape::kCount; ++i) {
        if (Column(i) < width) *reinterpret_cast<V*>(out + Column(i)) = V::From(values[i]);
      }
    });
  }
};

// The sum over a row's threads. `partial` is shared memory that no other sum uses.
template <class Shape>
FB_DEVICE float RowSum(float x, float (&partial)[kRowNormThreads / 32]) {
  x = LaneSum<32>(x);
  if constexpr (Shape::kThreads > 32) {
    if (Lane() == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = LaneSum<kRowNormThreads / 32>(partial[Lane() % (kRowNormThreads / 32)]);
  }
  return x;
}

template <class Source, class T, class Shape>
__global__ void __launch_bounds__(kRowNormThreads)
    RowNormKernel(const __grid_constant__ typename Source::Params params) {
  __shared__ float partial[2][kRowNormThreads / 32];
  constexpr int kRowsPerBlock = kRowNormThreads / Shape::kThreads;
  const RowNormParams& p = params.norm;
  const int group_blocks = CeilDiv(p.rows, kRowsPerBlock);
  const int group = p.groups == 1 ? 0 : blockIdx.x / group_blocks;
  const int row =
      (blockIdx.x - group * group_blocks) * kRowsPerBlock + threadIdx.x / Shape::kThreads;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (row >= RowCount(p.row_count, group, p.rows)) return;

  Segment<Shape> z{0, p.width};
  auto load = [&] {
    z.ForEach([](float& value, int, int) { value = 0; });
    Source::template Add<T>(params, group, row, z);
  };
  const bool resident = !Shape::kLoops || p.width <= Shape::kColumns;
  if (resident) load();
  auto for_each_segment = [&](auto f) {
    for (z.first = 0; z.first < (Shape::kLoops ? p.width : 1); z.first += Shape::kColumns) {
      if (!resident) load();
      f();
    }
  };

  float sum = 0, squares = 0;
  for_each_segment([&] { z.ForEach([&](float value, int, int) { sum += value; }); });
  const float mean = RowSum<Shape>(sum, partial[0]) / p.width;
  for_each_segment([&] {
    z.ForEach([&](float value, int i, int) {
      if (z.Column(i) < p.width) squares += (value - mean) * (value - mean);
    });
  });
  const float scale = rsqrtf(RowSum<Shape>(squares, partial[1]) / p.width + p.epsilon);
  for_each_segment([&] {
    if (p.sum) z.Store(p.sum, group, row);
    z.Combine(p.gamma, group, [&](float& x, float gamma) { x = (x - mean) * scale * gamma; });
    z.Combine(p.beta, group, [](float& x, float beta) { x += beta; });
    z.Store(p.out, group, row);
  });
}

template <class Source, class Shape>
void LaunchRowNorm(const typename Source::Params& p, Context& context) {
  const int64_t blocks =
      int64_t{p.norm.groups} * CeilDiv(p.norm.rows, kRowNormThreads / Shape::kThreads);
  VisitFloat(p.dtype(), [&]<class T>(T) {
    Launch(context, RowNormKernel<Source, T, Shape>, {blocks, kRowNormThreads}, p);
  });
}

// The registry rows of an op: a warp for each row, a block for each row, and any alignment.
template <class Source>
Table<typename Source::Params> RowNormTable(const char* warp, const char* block,
                                            const char* scalar) {
  using Params = typename Source::Params;
  constexpr auto vectorizes = [](const Params& p) {
    const RowNormParams& n = p.norm;
    return n.width % 8 == 0 && p.InputsAreAligned() && n.gamma.IsAligned() && n.beta.IsAligned() &&
           n.out.IsAligned() && n.sum.IsAligned();
  };
  constexpr auto launch_warp = [](const Params& p, Context& context) {
    if (p.norm.width <= 512) return LaunchRowNorm<Source, RowShape<32, 8, 2, false>>(p, context);
    if (p.norm.width <= 768) return LaunchRowNorm<Source, RowShape<32, 8, 3, false>>(p, context);
    LaunchRowNorm<Source, RowShape<32, 8, 4, false>>(p, context);
  };
  return {
      {{warp, kFloatDTypes, 75, kAnyLaterSm},
       launch_warp,
       [](const Params& p) { return p.norm.width <= 1024 && decltype(vectorizes){}(p); }},
      {{block, kFloatDTypes, 75, kAnyLaterSm},
       LaunchRowNorm<Source, RowShape<kRowNormThreads, 8, 4, true>>,
       vectorizes},
      {{scalar, kFloatDTypes, 75, kAnyLaterSm},
       LaunchRowNorm<Source, RowShape<kRowNormThreads, 1, 8, true>>},
  };
}

}  // namespace fb
