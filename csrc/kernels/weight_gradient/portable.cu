// The weight gradient for every GPU, on the portable GEMM's main loops.
#include "kernels/gemm/portable.cuh"
#include "kernels/weight_gradient/split_k.cuh"

namespace fb::weight_gradient {
namespace {

using Arch = Generation<FB_SM>;

// For the bias, each thread sums a pair of columns over its part of a k-block.
template <class Loop>
constexpr int kBiasParts = 2 * Loop::kThreads / Loop::kColumns;

template <class Loop>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    PortableKernel(NextKernel next, const __grid_constant__ WeightGradientParams p,
                   const __grid_constant__ SplitK split_k) {
  using Panel = portable_gemm::Panel<typename Loop::T, false>;
  constexpr int kParts = kBiasParts<Loop>;
  const Part part{p, split_k};
  const DenseLayer& layer = part.layer;
  const int first_row = part.row_tile * Loop::kRows,
            first_column = part.column_tile * Loop::kColumns;
  const int bias_part = 2 * threadIdx.x / Loop::kColumns, pair = 2 * threadIdx.x % Loop::kColumns;
  WaitForPreviousKernel();

  typename Loop::Sums sums = {};
  float bias[2] = {};
  part.ForEachRange([&](int group, int first, int end) {
    int own_k_block = part.results.bias ? part.row_tile : -1;
    auto add_to_bias = [&](int k_block, auto d_y) {
      if (k_block != own_k_block) return;
      own_k_block += part.results.row_tiles;
#pragma unroll 4
      for (int k = bias_part; k < Loop::kDepth; k += kParts) {
        const auto values = d_y(k, pair);
        bias[0] += values[0], bias[1] += values[1];
      }
    };
    const Panel x(layer.x, group, first_row, layer.m(), first);
    const Panel d_y(layer.d_y, group, first_column, layer.n(), first);
    Loop::Prime(x, d_y, max(end - first, 0));
    Loop::Multiply(x, d_y, max(end - first, 0), sums, add_to_bias);
  });
  next.Release();

  const int n = layer.n(), column = first_column + Loop::WarpColumn();
  if (part.results.bias) {
    StorePair(part.Bias(bias_part, kParts) + first_column + pair, bias, n - first_column - pair);
  }
  part.VisitWeight([&](auto* weight) {
#pragma unroll
    for (int strip = 0; strip < Loop::kWarpRows / 16; ++strip) {
      const int row = first_row + Loop::WarpRow() + 16 * strip;
      StoreStrip<Loop::kAligned>(sums.values[strip], Loop::Staging(),
                                 weight + int64_t{row} * n + column, n, layer.m() - row,
                                 n - column);
    }
  });
}

template <class Loop>
void LaunchLoop(const WeightGradientParams& p, Context& context) {
  constexpr Tiling kTiling{Loop::kRows, Loop::kColumns, Loop::kBlocksPerSm,
                           Loop::kAligned ? 550 * sizeof(typename Loop::T) : 2500,
                           kBiasParts<Loop>};
  LaunchAndAddUp(p, kTiling, context, [&](const SplitK& split_k, int64_t blocks) {
    Launch(context, PortableKernel<Loop>, {blocks, Loop::kThreads, Loop::kSharedBytes}, p, split_k);
  });
}

void LaunchAligned(const WeightGradientParams& p, Context& context) {
  auto launch = [&]<class Mma>(Mma) {
    LaunchLoop<portable_gemm::AlignedLoop<Mma, Arch, portable_gemm::kSquare>>(p, context);
  };
#if FB_SM >= 80
  if (p.dtype() == DType::kFloat32) return launch(Tf32RowMma{});
#endif
  VisitHalfMma<Arch>(p.dtype(), launch);
}

void LaunchGeneral(const WeightGradientParams& p, Context& context) {
  VisitMma<Arch>(p.dtype(), p.tf32, [&]<class Mma>(Mma) {
    if constexpr (!Byte<typename Mma::T>) {
      LaunchLoop<portable_gemm::GeneralLoop<Mma, Arch, 128>>(p, context);
    }
  });
}

}  // namespace
}  // namespace fb::weight_gradient

template <>
fb::Table<fb::WeightGradientParams> fb::GenerationRows<fb::WeightGradientParams, FB_SM>() {
  using namespace weight_gradient;
  auto aligned = [](const WeightGradientParams& p, const Gpu&) {
    return p.IsAligned() && (p.dtype() != DType::kFloat32 || (Arch::kAmpere && p.tf32));
  };
  return {{{FB_ROW_NAME("weight_gradient", "_aligned"), Arch::kFloats, FB_SM, kAnyLaterSm},
           LaunchAligned,
           aligned},
          {{FB_ROW_NAME("weight_gradient", ""), Arch::kFloats, FB_SM, kAnyLaterSm}, LaunchGeneral}};
}
