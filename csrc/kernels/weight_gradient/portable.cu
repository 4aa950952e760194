// The weight gradient for every GPU, dtype, size and alignment, on the portable GEMM's main loop.
#include "kernels/gemm/portable.cuh"
#include "kernels/weight_gradient/split_k.cuh"

namespace fb::weight_gradient {

constexpr int kTile = 128, kBiasParts = portable_gemm::kThreads / kTile;

template <class B>
__global__ void __launch_bounds__(portable_gemm::kThreads, B::kBlocksPerSm)
    PortableKernel(NextKernel next, const __grid_constant__ WeightGradientParams p,
                   const __grid_constant__ SplitK split_k) {
  using T = typename B::T;
  const Part part{p, split_k};
  const DenseLayer& layer = part.layer;
  const int m = layer.m(), n = layer.n();
  GemmParams product{.n = n};
  const B block{product, 0, part.row_tile * kTile, part.column_tile * kTile, m};
  WaitForPreviousKernel();

  if (const int column = block.first_column + threadIdx.x % kTile; part.results.bias) {
    const int own = threadIdx.x / kTile, step = part.results.row_tiles * kBiasParts;
    float sum = 0;
    part.ForEachRange([&](int group, int first, int end) {
      const T* const d_y = layer.d_y.Group<const T>(group) + min(column, n - 1);
#pragma unroll 8
      for (int row = first + part.row_tile * kBiasParts + own; row < end; row += step) {
        sum += float(d_y[int64_t{row} * n]);
      }
    });
    if (column < n) part.Bias(own, kBiasParts)[column] = sum;
  }
  if (!part.results.weight) return;

  typename B::Sums sums = {};
  part.ForEachRange([&](int group, int first, int end) {
    product.a = {{layer.x.Group<T>(group) + int64_t{first} * m}, m};
    product.b = {{layer.d_y.Group<T>(group) + int64_t{first} * n}, n};
    product.k = max(end - first, 0);
    block.template Multiply<true, false>(sums);
  });
  next.Release();
  part.VisitWeight([&](auto* to) {
    sums.ForEach([&](float& x, int strip, int i) {
      const int row = block.first_row + B::WarpRow() + 16 * strip + StripRow(RowHalf(i));
      const int column = block.ColumnOf(i);
      if (i % 2 == 0 && row < m) StorePair(to + int64_t{row} * n + column, &x, n - column);
    });
  });
}

template <class Arch>
void LaunchPortable(const WeightGradientParams& p, Context& context) {
  VisitMma<Arch>(p.dtype(), p.tf32, [&]<class Mma>(Mma) {
    if constexpr (!Byte<typename Mma::T>) {
      using B = portable_gemm::Block<Mma, Arch, kTile>;
      constexpr Tiling kTiling{kTile, kTile, B::kBlocksPerSm, 2500, kBiasParts};
      LaunchAndAddUp(p, kTiling, context, [&](const SplitK& split_k, int64_t blocks) {
        Launch(context, PortableKernel<B>,
               {blocks, portable_gemm::kThreads, sizeof(typename B::Storage)}, p, split_k);
      });
    }
  });
}

}  // namespace fb::weight_gradient

template <>
fb::Table<fb::WeightGradientParams> fb::GenerationRows<fb::WeightGradientParams, FB_SM>() {
  using Arch = Generation<FB_SM>;
  const char* name = Arch::kAmpere ? "weight_gradient_sm80" : "weight_gradient_sm75";
  return {{{name, Arch::kFloats, FB_SM, kAnyLaterSm}, weight_gradient::LaunchPortable<Arch>}};
}
