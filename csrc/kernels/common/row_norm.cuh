// One kernel that normalises rows, whatever they are made from.
//
// A warp or a block takes one row after another and holds it in registers as floats, so memory is
// read once and the variance comes from centred values. The next row loads meanwhile. A block reads
// a row that is too wide for its registers three times instead.
//
// Params has `norm`, `dtype()` and `InputsAreAligned()`. A Source<T, Shape> supplies rows from
// inputs of type T: `Fetch(row, columns)` starts its loads, and `AddTo(z, columns)` uses them.
#pragma once

#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/common/registry.h"
#include "kernels/common/row_norm.h"
#include "kernels/common/row_segment.cuh"

namespace fb {

inline constexpr int kRowNormThreads = 128, kRowNormWarps = kRowNormThreads / 32;

template <class Shape>
struct RowNormStorage {
  enum Parameter { kGamma, kBeta, kBias };
  static constexpr int kRun = Shape::kSize < 4 ? Shape::kSize : 4;

  // As floats, and thread by thread, so that reading them has no bank conflicts.
  Vector<float, kRun> parameters[3][Shape::kValues / kRun][Shape::kThreads];
  float partial[2][kRowNormWarps];

  // Warps that have the same columns take a parameter each.
  FB_DEVICE void Keep(Parameter which, const Array& array, int group,
                      const Columns<Shape>& columns) {
    if (Shape::kThreads == 32 && threadIdx.x / 32 != which) return;
    VisitFloat(array.dtype, [&]<class T>(T) {
      const auto values = array ? columns.Load(array.Group<const T>(group)) : Segment<T, Shape>{};
      ForEachValue<Shape>([&](int i) { Run(which, i).items[i % kRun] = values[i]; });
    });
  }

  FB_DEVICE Vector<float, kRun>& Run(Parameter which, int i) {
    return parameters[which][i / kRun][threadIdx.x % Shape::kThreads];
  }
  FB_DEVICE float Get(Parameter which, int i) { return Run(which, i)[i % kRun]; }

  // The sum of `term(i)` over the columns that exist.
  template <class Term>
  FB_DEVICE static float OwnSum(const Columns<Shape>& columns, Term term) {
    float sum = 0, vector_sum;
    ForEachValue<Shape>([&](int i) {
      vector_sum = i % Shape::kSize == 0 ? term(i) : vector_sum + term(i);
      if ((i + 1) % Shape::kSize == 0 && columns.HasValue(i)) sum += vector_sum;
    });
    return sum;
  }

  // The sum over a row's threads. Successive sums must alternate `turn`.
  FB_DEVICE float RowSum(float x, int turn) {
    x = LaneSum<32>(x);
    if constexpr (Shape::kThreads > 32) {
      if (Lane() == 0) partial[turn][threadIdx.x / 32] = x;
      __syncthreads();
      x = LaneSum<kRowNormWarps>(partial[turn][Lane() % kRowNormWarps]);
    }
    return x;
  }
};

// kResident says that the row fits in one segment.
template <class Params, class Source, class Shape, bool kResident, int kMinBlocks>
__global__ void __launch_bounds__(kRowNormThreads, kMinBlocks)
    RowNormKernel(const __grid_constant__ Params params, int group_blocks) {
  using Storage = RowNormStorage<Shape>;
  static_assert(sizeof(Storage) <= kSm75SharedBytes && (kResident || Shape::kThreads > 32));
  extern __shared__ uint4 row_norm_shared[];
  Storage& shared = *reinterpret_cast<Storage*>(row_norm_shared);
  constexpr int kRowsAtOnce = kRowNormThreads / Shape::kThreads;
  const RowNormParams& p = params.norm;
  const int group = p.groups == 1 ? 0 : blockIdx.x / group_blocks;
  const int first = (blockIdx.x - group * group_blocks) * kRowsAtOnce,
            step = group_blocks * kRowsAtOnce;
  const int rows = RowCount(p.row_count, group, p.rows);
  int row = first + threadIdx.x / Shape::kThreads;
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (first >= rows) return;

  Source source(params, group);
  Columns<Shape> columns{0, p.width};
  Segment<float, Shape> z;
  auto keep_affine = [&] {
    shared.Keep(Storage::kGamma, p.gamma, group, columns);
    shared.Keep(Storage::kBeta, p.beta, group, columns);
  };
  auto assemble = [&] {
    ForEachValue<Shape>([&](int i) { z.Set(i, shared.Get(Storage::kBias, i)); });
    source.AddTo(z, columns);
  };
  auto for_each_segment = [&](auto f) {
    if constexpr (kResident) {
      f();
    } else {
      for (columns.first = 0; columns.first < p.width; columns.first += Shape::kColumns) {
        source.Fetch(row, columns);
        shared.Keep(Storage::kBias, p.bias, group, columns);
        assemble();
        f();
      }
    }
  };
  if constexpr (kResident) {
    if (row < rows) source.Fetch(row, columns);
    shared.Keep(Storage::kBias, p.bias, group, columns);
    keep_affine();
    __syncthreads();
  }

  for (; row < rows; row += step) {
    if constexpr (kResident) {
      assemble();
      if (row + step < rows) source.Fetch(row + step, columns);
    }
    float sum = 0, squares = 0;
    for_each_segment([&] { sum += Storage::OwnSum(columns, [&](int i) { return z[i]; }); });
    const float mean = shared.RowSum(sum, 0) / p.width;
    for_each_segment([&] {
      if (p.sum) columns.Store(z, p.sum, group, row);
      squares += Storage::OwnSum(columns, [&](int i) { return (z[i] - mean) * (z[i] - mean); });
    });
    const float scale = rsqrtf(__fdividef(shared.RowSum(squares, 1), p.width) + p.epsilon);
    for_each_segment([&] {
      if constexpr (!kResident) keep_affine();
      ForEachValue<Shape>([&](int i) {
        z.Set(i, (z[i] - mean) * scale * shared.Get(Storage::kGamma, i) +
                     shared.Get(Storage::kBeta, i));
      });
      columns.Store(z, p.out, group, row);
    });
  }
}

template <class Params, template <class, class> class Source>
class RowNormTable {
 public:
  // The registry rows of an op: a warp for each row, a block for each row, and any alignment.
  static Table<Params> Make(const char* warp, const char* block, const char* scalar) {
    return {{{warp, kFloatDTypes, 75, kAnyLaterSm}, LaunchWarps, FitsWarp},
            {{block, kFloatDTypes, 75, kAnyLaterSm}, LaunchBlocks<8, 4>, Vectorizes},
            {{scalar, kFloatDTypes, 75, kAnyLaterSm}, LaunchBlocks<1, 8>}};
  }

 private:
  static bool Vectorizes(const Params& p, const Gpu&) {
    const RowNormParams& n = p.norm;
    return n.width % 8 == 0 && p.InputsAreAligned() && n.gamma.IsAligned() && n.beta.IsAligned() &&
           n.bias.IsAligned() && n.out.IsAligned() && n.sum.IsAligned();
  }

  static bool FitsWarp(const Params& p, const Gpu& gpu) {
    return p.norm.width <= 1024 && Vectorizes(p, gpu);
  }

  static void LaunchWarps(const Params& p, Context& context) {
    if (p.norm.width <= 256) return LaunchShape<RowShape<32, 8, 1>, true>(p, context);
    if (p.norm.width <= 512) return LaunchShape<RowShape<32, 8, 2>, true>(p, context);
    if (p.norm.width <= 768) return LaunchShape<RowShape<32, 8, 3>, true>(p, context);
    LaunchShape<RowShape<32, 8, 4>, true>(p, context);
  }

  template <int kSize, int kCount>
  static void LaunchBlocks(const Params& p, Context& context) {
    using Shape = RowShape<kRowNormThreads, kSize, kCount>;
    if (2 * p.norm.width <= Shape::kColumns) {
      return LaunchShape<RowShape<kRowNormThreads, kSize, kCount / 2>, true>(p, context);
    }
    if (p.norm.width <= Shape::kColumns) return LaunchShape<Shape, true>(p, context);
    LaunchShape<Shape, false>(p, context);
  }

  template <class Shape, bool kResident>
  static void LaunchShape(const Params& p, Context& context) {
    constexpr int kSharedBytes = sizeof(RowNormStorage<Shape>);
    // Two rows each halve the cost of the parameters. On an H100, more make the tail too long:
    // 27.3 us at 16,384 x 768, against 28.0 with four.
    int group_blocks = CeilDiv(p.norm.rows, kRowNormThreads / Shape::kThreads);
    if (int64_t{p.norm.groups} * group_blocks > 8 * context.gpu().multiprocessors) {
      group_blocks = CeilDiv(group_blocks, Shape::kThreads == 32 && Shape::kCount > 1 ? 2 : 4);
    }
    VisitFloat(p.dtype(), [&]<class T>(T) {
      // 16-bit rows of 768 fit in the registers of six blocks, if the compiler is told to try.
      constexpr int kMinBlocks = sizeof(T) == 2 && Shape::kValues == 24 ? 6 : 1;
      const auto kernel = RowNormKernel<Params, Source<T, Shape>, Shape, kResident, kMinBlocks>;
      Launch(context, kernel,
             {int64_t{p.norm.groups} * group_blocks, kRowNormThreads, kSharedBytes}, p,
             group_blocks);
    });
  }
};

}  // namespace fb
