#include "kernels/gemm/gemm.h"

#include "kernels/layer_norm/layer_norm.h"

namespace fb {
namespace {

// Groups that differ only in their rows make one taller product, with fewer partial tiles.
void FoldGroupsIntoRows(GemmParams& p) {
  auto follows = [&](const auto& x) { return !x || x.group_stride == int64_t{p.m} * x.stride; };
  auto shared = [](const auto&... arrays) { return (... && (arrays.group_stride == 0)); };
  if (!p.transpose_a && follows(p.a) && follows(p.a_scales) && follows(p.c) && follows(p.out) &&
      follows(p.derivatives) &&
      shared(p.b, p.b_scales, p.alpha, p.beta, p.bias, p.norm_gamma, p.norm_beta,
             p.quantized.scale) &&
      int64_t{p.groups} * p.m <= kMaxExtent) {
    p.m *= p.groups;
    p.groups = 1;
  }
}

void ReserveExchange(GemmParams& p, Context& context) {
  // Enough for the narrowest tiles, and for rows rounded up to a cluster of the tallest.
  const int64_t tile_rows = int64_t{p.groups} * CeilDiv(p.m, 256) * 256 * CeilDiv(p.n, 64);
  const int64_t rows = std::min<int64_t>(tile_rows, kMaxExchangingBlocks * 128);
  if (p.norm_gamma) p.moments = context.ZeroedScratch(rows * kMomentsBytesPerRow);
  if (p.quantized.row_scales) p.magnitudes = context.ZeroedScratch(rows * kMagnitudesBytesPerRow);
}

void RunKernel(GemmParams p, Context& context) {
  context.LaunchWhereLastEnded([&](bool descending) {
    p.descending = descending;
    Run(AllGenerations<GemmParams>(), p, context);
  });
}

// Runs the GEMM, then the layer norm's kernel to quantise, and to normalise if no GEMM fuses that.
void GemmThenRows(const GemmParams& p, Context& context) {
  GemmParams product = p;
  product.quantized = {};
  // The norm's input stays in float32, as it does in a fused kernel: it may have a large mean.
  const bool norms_later = p.norm_gamma && !Find(AllGenerations<GemmParams>(), product, context);
  if (norms_later) product.norm_gamma = product.norm_beta = {};
  const DType dtype = norms_later ? DType::kFloat32 : p.out.dtype;
  if (!p.out || p.out.dtype != dtype || (norms_later && p.quantized)) {
    product.out = {context.ScratchArray(p.groups, int64_t{p.m} * p.n, dtype), p.n};
  }
  RunKernel(product, context);
  LayerNorm({.x = product.out,
             .norm = {.groups = p.groups,
                      .rows = p.m,
                      .width = p.n,
                      .row_count = p.row_count,
                      .gamma = norms_later ? p.norm_gamma : Array{},
                      .beta = p.norm_beta,
                      .epsilon = p.epsilon,
                      .out = norms_later ? Array(p.out) : Array{},
                      .quantized = p.quantized}},
            context);
}

}  // namespace

void Gemm(GemmParams p, Context& context) {
  if (p.dtype() == DType::kInt8 && p.k >= 1 << 17) {
    throw NoKernel("a sum of " + std::to_string(p.k) + " int8 products could overflow");
  }
  if (p.groups > 1) p.row_count = {};
  ReserveExchange(p, context);
  FoldGroupsIntoRows(p);
  if ((p.norm_gamma || p.quantized) && !Find(AllGenerations<GemmParams>(), p, context)) {
    GemmThenRows(p, context);
  } else {
    RunKernel(p, context);
  }
}

}  // namespace fb
