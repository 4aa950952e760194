// One kernel for the gradients of normalised rows, and its registry rows.
//
// It recomputes each row and its dropout mask from the forward kernel's Source, so nothing is saved
// and z is never rounded. Threads sum the parameters' gradients over their rows in registers, and
// each block writes one row of partial sums. Rows that are too wide for the registers are read
// three times, and their partial sums stay in global memory.
//
// A Source also has `Prefetch(row, width)`, which all of a row's threads call for their next row. A
// Sink receives the gradient of z when it is not a dense array: `Prepare(row)` starts its loads,
// `Consume(d_z, columns, row)` gets each segment, and `Finish(columns)` comes last.
#pragma once

#include "kernels/layer_norm/row_norm.cuh"
#include "kernels/runtime/registry.h"

namespace fb {

template <class Shape, bool kResident>
struct NoSink {
  static constexpr int kSharedBytes = 0;

  FB_DEVICE NoSink(const auto&, int, void*) {}
  FB_DEVICE void Prepare(int) {}
  FB_DEVICE void Consume(const Segment<float, Shape>&, const Columns<Shape>&, int) {}
  FB_DEVICE void Finish(const Columns<Shape>&) {}
};

// The gradients that are summed over rows: those of gamma, beta and any bias.
template <class Params>
inline constexpr int kRowSums = 2 + decltype(Params::forward)::kHasBias;

// `partials` is [kRowSums, blocks, width].
template <class Params, class Source, class Sink, class Shape, bool kResident, int kMinBlocks>
__global__ void __launch_bounds__(kRowNormThreads, kMinBlocks)
    RowNormBackwardKernel(const __grid_constant__ Params params, int group_blocks,
                          float* partials) {
  using Storage = RowNormStorage<Shape>;
  using Floats = Segment<float, Shape>;
  extern __shared__ uint4 row_norm_shared[];
  Storage& shared = *reinterpret_cast<Storage*>(row_norm_shared);
  constexpr int kRowsAtOnce = kRowNormThreads / Shape::kThreads;
  const RowNormParams& p = params.forward.norm;
  const RowNormGradients& d = params.d;
  const int group = p.groups == 1 ? 0 : blockIdx.x / group_blocks;
  const int warp = threadIdx.x / 32, rows = RowCount(p.row_count, group, p.rows);
  int warp_row = (blockIdx.x - group * group_blocks) * kRowsAtOnce + Shape::FirstRowOfWarp(), row;
  WaitForPreviousKernel();

  Source source(params.forward, group);
  Sink sink(params, group, &shared + 1);
  RowDropout<Shape> dropout(p, group);
  Columns<Shape> columns{0, p.width};
  constexpr int kSums = kRowSums<Params>;
  Floats z, d_out, sums[kSums] = {};
  auto cache_parameters = [&] {
    shared.Cache(Storage::kGamma, p.gamma, group, columns);
    shared.Cache(Storage::kBias, p.bias, group, columns);
  };
  auto for_each_sum = [&](auto f) {
#pragma unroll
    for (int which = 0; which < kSums; ++which) f(sums[which], typename Storage::Parameter(which));
  };
  auto store_sums = [&] {
    for_each_sum([&](const Floats& sum, int which) {
      columns.Store(sum, partials, which * gridDim.x + blockIdx.x);
    });
  };
  auto add = [&](Floats& to, const Array& array) {
    VisitFloat(array.dtype,
               [&]<class T>(T) { Add(to, columns.Load(array.Group<const T>(group), row)); });
  };
  auto assemble = [&](auto while_fetching) {
    source.Fetch(row, columns);
    while_fetching();
    d_out = {};
    add(d_out, d.out);
    dropout.Draw(row, columns);
    dropout.Apply(d_out, false);
    ForEachValue<Shape>([&](int i) { z.Set(i, shared.Get(Storage::kBias, i)); });
    source.template AddTo<true>(z, columns, [&] { dropout.Apply(z, true); });
  };
  auto for_each_segment = [&](auto f) {
    if constexpr (kResident) {
      f();
    } else {
      for (columns.first = 0; columns.first < p.width; columns.first += Shape::kColumns) {
        cache_parameters(), assemble([] {}), f();
      }
    }
  };
  if constexpr (kResident) {
    cache_parameters();
    __syncthreads();
  } else {
    for (; columns.first < p.width; columns.first += Shape::kColumns) store_sums();
  }

  const float inv_width = 1.f / p.width;
  auto d_normed = [&](int i) { return d_out[i] * shared.Get(Storage::kGamma, i); };
  for (const int step = group_blocks * kRowsAtOnce; warp_row < rows; warp_row += step) {
    row = Shape::OwnRow(warp_row, rows);
    const bool is_repeat = row != warp_row + Shape::RowInWarp();
    if constexpr (kResident) {
      assemble([&] {
        // There are no registers to load the next row into.
        if (Shape::kSize == 1 || row + step >= rows) return;
        source.Prefetch(row + step, p.width);
        const int size = SizeOf(d.out.dtype);
        const int64_t start = group * d.out.group_stride + int64_t{row + step} * p.width;
        if (Shape::Thread() == 0)
          PrefetchRow(static_cast<char*>(d.out.data) + start * size, p.width * size);
      });
    }
    sink.Prepare(row);
    float sum = 0, squares = 0, d_sum = 0, projection = 0;
    for_each_segment([&] { sum += Storage::ThreadSum(columns, [&](int i) { return z[i]; }); });
    const float mean = shared.MeanToSubtract(sum, 0, p);
    auto centre = [&] { ForEachValue<Shape>([&](int i) { z.Set(i, z[i] - mean); }); };
    for_each_segment([&] {
      centre();
      squares += Storage::ThreadSum(columns, [&](int i) { return z[i] * z[i]; });
      d_sum += Storage::ThreadSum(columns, d_normed);
      projection += Storage::ThreadSum(columns, [&](int i) { return z[i] * d_normed(i); });
    });
    const float scale = rsqrtf(shared.RowReduce(squares, 1, std::plus()) * inv_width + p.epsilon);
    const float d_mean = shared.MeanToSubtract(d_sum, 2, p);
    projection = shared.RowReduce(projection, 3, std::plus()) * inv_width * scale;

    for_each_segment([&] {
      if constexpr (!kResident) {
        centre();
        for_each_sum([&](Floats& sum, int which) {
          sum = columns.Load(partials, which * gridDim.x + blockIdx.x);
        });
      }
      auto accumulate = [&](int which, int i, float x) {
        if (!is_repeat) sums[which].Set(i, sums[which][i] + x);
      };
      ForEachValue<Shape>([&](int i) {
        const float normed = z[i] * scale;
        accumulate(Storage::kGamma, i, d_out[i] * normed), accumulate(Storage::kBeta, i, d_out[i]);
        // Rounded as it was in the mean, so that a row of width 1 has no gradient.
        const float own = __fmul_rn(d_out[i], shared.Get(Storage::kGamma, i));
        z.Set(i, scale * (own - d_mean - normed * projection));
      });
      if (d.sum) add(z, d.sum);
      if (d.z) columns.Store(z, d.z, group, row);
      sink.Consume(z, columns, row);
      if constexpr (kSums > Storage::kBias) {
        dropout.Apply(z, true);
        if (d.dropped) columns.Store(z, d.dropped, group, row);
        ForEachValue<Shape>([&](int i) { accumulate(Storage::kBias, i, z[i]); });
      }
      if constexpr (!kResident) store_sums();
    });
  }

  sink.Finish(columns);

  for (int lane_mask = Shape::kLanes; lane_mask < 32; lane_mask *= 2) {
    for_each_sum([&](Floats& sum, int) {
      ForEachValue<Shape>(
          [&](int i) { sum.Set(i, sum[i] + __shfl_xor_sync(kAllLanes, sum[i], lane_mask)); });
    });
  }
  // Reduces the sums across warps, one at a time, reusing the parameters' shared memory.
  for (int from = kRowNormWarps / Shape::kWarps - 1; from > 0; --from) {
    auto for_each_slot = [&](auto f) {
      for_each_sum([&](Floats& sum, auto which) {
        ForEachValue<Shape>(
            [&](int i) { f(sum, i, shared.Run(which, i).items[i % Storage::kRun]); });
      });
    };
    __syncthreads();
    if (warp == from && Shape::RowInWarp() == 0)
      for_each_slot([](Floats& sum, int i, float& slot) { slot = sum[i]; });
    __syncthreads();
    if (warp == from - 1) {
      for_each_slot([](Floats& sum, int i, float& slot) { sum.Set(i, sum[i] + slot); });
    }
  }
  if (kResident && warp < Shape::kWarps) store_sums();
}

template <class Params, template <class, class> class Source,
          template <class, bool> class Sink = NoSink>
class RowNormBackwardTable {
  using Forward = decltype(Params::forward);

 public:
  // A warp for each row, a block for each row, and any alignment.
  static Table<Params> Make(const char* warp, const char* block, const char* scalar) {
    auto fits_warp = [](const Params& p, const Gpu& gpu) {
      return p.forward.norm.width <= 1024 && Vectorizes(p, gpu);
    };
    return {{{warp, kFloatDTypes, 75, kAnyLaterSm}, LaunchWarps, fits_warp},
            {{block, kFloatDTypes, 75, kAnyLaterSm}, LaunchBlocks<8, 2>, Vectorizes},
            {{scalar, kFloatDTypes, 75, kAnyLaterSm}, LaunchBlocks<1, 8>}};
  }

 private:
  static bool Vectorizes(const Params& p, const Gpu&) {
    return p.forward.norm.HasVectors() && p.forward.InputsAreAligned() &&
           HaveVectors({p.d.out, p.d.sum}) && p.ResultsAreAligned();
  }

  static void LaunchWarps(const Params& p, Context& context) {
    const int width = p.forward.norm.width;
    if constexpr (Forward::kSharesWarps) {
      if (width <= 128) return LaunchShape<RowShape<8, 1, 8, 2>, true, 3>(p, context);
      if (width <= 256) return LaunchShape<RowShape<16, 1, 8, 2>, true, 3>(p, context);
    } else {
      if (width <= 256) return LaunchShape<RowShape<32, 1, 8, 1>, true, 5>(p, context);
    }
    if (width <= 512) return LaunchShape<RowShape<32, 1, 8, 2>, true, 3>(p, context);
    // A third block would spill. On an H100 that is 18 us slower at 16,384 rows.
    if (width <= 768) return LaunchShape<RowShape<32, 1, 8, 3>, true, 2>(p, context);
    LaunchShape<RowShape<32, 1, 8, 4>, true, 2>(p, context);
  }

  template <int kSize, int kCount>
  static void LaunchBlocks(const Params& p, Context& context) {
    using Shape = RowShape<32, kRowNormWarps, kSize, kCount>;
    if (p.forward.norm.width <= Shape::kColumns) return LaunchShape<Shape, true, 3>(p, context);
    if constexpr (kSize > 1) {
      using Wide = RowShape<32, kRowNormWarps, kSize, 2 * kCount>;
      if (p.forward.norm.width <= Wide::kColumns) return LaunchShape<Wide, true, 2>(p, context);
    }
    LaunchShape<RowShape<32, kRowNormWarps, kSize, kCount / 2>, false, 4>(p, context);
  }

  template <class Shape, bool kResident, int kBlocksPerSm>
  static void LaunchShape(const Params& p, Context& context) {
    const RowNormParams& n = p.forward.norm;
    auto blocks_for = [&](int sms) {
      return std::min(CeilDiv(n.rows, kRowNormThreads / Shape::kThreads),
                      CeilDiv(kBlocksPerSm * std::min(sms, kMostMultiprocessors), n.groups));
    };
    const int64_t row_bytes = int64_t{n.groups} * n.width * sizeof(float);
    auto* partials =
        static_cast<float*>(context.Scratch(kRowSums<Params> * blocks_for(INT_MAX) * row_bytes));
    const int group_blocks = blocks_for(context.gpu().multiprocessors);
    const int64_t blocks = int64_t{n.groups} * group_blocks;
    using OwnSink = Sink<Shape, kResident>;
    VisitFloat(p.dtype(), [&]<class T>(T) {
      Launch(
          context,
          RowNormBackwardKernel<Params, Source<T, Shape>, OwnSink, Shape, kResident, kBlocksPerSm>,
          {blocks, kRowNormThreads, sizeof(RowNormStorage<Shape>) + OwnSink::kSharedBytes}, p,
          group_blocks, partials);
    });
    auto sum = [&](int which, const Array& out) {
      return PartialSums{partials + which * blocks * n.width, n.groups, group_blocks, n.width, out};
    };
    std::vector sums{sum(0, p.d.gamma), sum(1, p.d.beta)};
    if (Forward::kHasBias) sums.push_back(sum(2, p.d.bias));
    sums.insert(sums.end(), p.other_sums.begin(), p.other_sums.end());
    AddUp(std::move(sums), context);
  }
};

}  // namespace fb
