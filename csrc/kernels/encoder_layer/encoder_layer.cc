#include "kernels/encoder_layer/encoder_layer.h"

#include <cmath>

#include "kernels/attention/attention.h"
#include "kernels/common/clear.h"

namespace fb {

void EncoderLayer(const EncoderLayerParams& p, Context& context) {
  const DType dtype = p.x.dtype;
  const int head_size = p.width / p.heads;
  const Array token_count = p.cu_seqlens.Offset(p.sequences);
  auto rows_at = [&](void* data, int width) {
    return Matrix{{data, dtype, int64_t{p.tokens} * width}, width};
  };
  auto allocate = [&](int width) {
    return context.Scratch(int64_t{p.groups} * p.tokens * width * SizeOf(dtype));
  };
  // Buffers whose lives do not overlap share memory; attention's result borrows the layer's.
  void* const wide = allocate(std::max(3 * p.width, p.inner));
  const Matrix x{p.x, p.width}, out{p.out, p.width}, attended = out;
  const Matrix qkv = rows_at(wide, 3 * p.width), inner = rows_at(wide, p.inner);
  const Matrix normed = rows_at(allocate(p.width), p.width);

  // Each kernel runs the other way from the last, so it starts on rows that are still in L2.
  auto project = [&](const Matrix& from, const EncoderLayerParams::Projection& by, const Matrix& to,
                     const Matrix& residual, Activation activation, bool descending) {
    GemmParams gemm{.groups = p.groups,
                    .m = p.tokens,
                    .n = int(to.stride),
                    .k = int(from.stride),
                    .a = from,
                    .b = {by.weight, to.stride},
                    .c = residual,
                    .out = to,
                    .tf32 = p.tf32,
                    .bias = by.bias,
                    .activation = activation,
                    .norm_gamma = by.gamma,
                    .norm_beta = by.beta,
                    .epsilon = p.epsilon,
                    .row_count = p.groups == 1 ? token_count : Array{},
                    .descending = descending};
    ReserveScratch(gemm, context);
    return gemm;
  };
  auto heads_of = [&](const Matrix& matrix, int column) {
    return Heads{matrix.Offset(column), matrix.stride, head_size};
  };
  const auto to_qkv = project(x, p.qkv, qkv, {}, Activation::kNone, p.descending);
  AttentionParams attention{.groups = p.groups,
                            .tokens = p.tokens,
                            .key_tokens = p.tokens,
                            .heads = p.heads,
                            .key_heads = p.heads,
                            .head_size = head_size,
                            .query = heads_of(qkv, 0),
                            .key = heads_of(qkv, p.width),
                            .value = heads_of(qkv, 2 * p.width),
                            .out = heads_of(attended, 0),
                            .scale = float(1 / std::sqrt(head_size)),
                            .tf32 = p.tf32,
                            .cu_seqlens = p.cu_seqlens,
                            .sequences = p.sequences,
                            .max_seqlen = p.max_seqlen,
                            .zero_spare_rows = false,
                            .descending = !p.descending};
  ReserveScratch(attention, context);
  const auto to_normed =
      project(attended, p.attention_out, normed, x, Activation::kNone, p.descending);
  const auto to_inner = project(normed, p.up, inner, {}, p.activation, !p.descending);
  const auto to_out = project(inner, p.down, out, normed, Activation::kNone, p.descending);

  Gemm(to_qkv, context);
  Attention(attention, context);
  Gemm(to_normed, context);
  Gemm(to_inner, context);
  Gemm(to_out, context);
  if (p.zero_spare_rows) ClearSpareRows(p.out, p.groups, p.tokens, p.width, token_count, context);
}

}  // namespace fb
