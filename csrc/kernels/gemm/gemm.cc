#include "kernels/gemm/gemm.h"

#include "kernels/layer_norm/layer_norm.h"

namespace fb {
namespace {

// Groups that differ only in their rows make one taller product, with fewer partial tiles.
void FoldGroupsIntoRows(GemmParams& p) {
  auto continues = [&](const Matrix& x) { return !x || x.group_stride == p.m * x.stride; };
  auto shared = [](const auto&... arrays) { return (... && (arrays.group_stride == 0)); };
  if (!p.transpose_a && continues(p.a) && continues(p.c) && continues(p.out) &&
      shared(p.b, p.alpha, p.beta, p.bias, p.norm_gamma, p.norm_beta) &&
      int64_t{p.groups} * p.m <= kMaxExtent) {
    p.m *= p.groups;
    p.groups = 1;
  }
}

// The norm's input stays in float32, as it does in a fused kernel: it may have a large mean.
void GemmThenNorm(const Kernel<GemmParams>& kernel, const GemmParams& p, Context& context) {
  GemmParams product = p;
  product.norm_gamma = product.norm_beta = {};
  if (p.out.dtype != DType::kFloat32) {
    const int64_t size = int64_t{p.m} * p.n;
    void* sums = context.TemporaryScratch(p.groups * size * sizeof(float));
    product.out = {{sums, DType::kFloat32, size}, p.n};
  }
  Run(kernel, product, context);
  LayerNorm(
      {.x = product.out,
       .norm = {p.groups, p.m, p.n, p.row_count, p.norm_gamma, p.norm_beta, p.epsilon, p.out}},
      context);
}

}  // namespace

const Table<GemmParams>& GemmKernels() {
  static const auto table = Concatenate<GemmParams>({
#if FB_HOPPER
      GemmKernelsSm90(),
#endif
#if FB_AMPERE
      GemmKernelsSm80(),
#endif
      GemmKernelsSm75(),
  });
  return table;
}

void ReserveScratch(GemmParams& p, Context& context) {
  if (!p.norm_gamma) return;
  // Enough for the narrowest tiles, and for rows rounded up to a cluster of the tallest.
  const int64_t tile_rows = int64_t{p.groups} * CeilDiv(p.m, 256) * 256 * CeilDiv(p.n, 64);
  p.statistics = context.ZeroedScratch(std::min<int64_t>(tile_rows, kMaxExchangingBlocks * 128) *
                                       kStatisticsBytesPerRow);
}

void Gemm(GemmParams p, Context& context) {
  FoldGroupsIntoRows(p);
  const Kernel<GemmParams>& kernel = Select(GemmKernels(), p, context);
  if (p.norm_gamma && kernel.min_sm < 90) {
    GemmThenNorm(kernel, p, context);
  } else {
    Run(kernel, p, context);
  }
}

}  // namespace fb
