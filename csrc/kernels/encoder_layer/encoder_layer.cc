#include "kernels/encoder_layer/encoder_layer.h"

#include <cmath>

#include "kernels/common/clear.h"

namespace fb {
namespace {

// What a kernel leaves for the next: floats, their 8-bit form, or both.
struct Rows {
  Matrix floats;
  QuantizedOut quantized;

  Matrix Operand() const { return quantized ? Matrix{quantized, floats.stride} : floats; }
};

}  // namespace

AttentionParams EncoderLayerParams::Attending(const Matrix& qkv, const Matrix& attended) const {
  return {.groups = groups,
          .tokens = tokens,
          .key_tokens = tokens,
          .heads = heads,
          .key_heads = heads,
          .head_size = width / heads,
          .query = HeadsOf(qkv),
          .key = HeadsOf(qkv, width),
          .value = HeadsOf(qkv, 2 * width),
          .out = HeadsOf(attended),
          .copies = attention_terms,
          .scale = float(1 / std::sqrt(width / heads)),
          .tf32 = tf32,
          .cu_seqlens = cu_seqlens,
          .sequences = sequences,
          .max_seqlen = max_seqlen,
          .zero_spare_rows = false,
          .relative_bias = relative_bias,
          .reach = reach,
          .descending = !descending};
}

void EncoderLayer(const EncoderLayerParams& p, Context& context) {
  using Projection = EncoderLayerParams::Projection;
  const DType dtype = p.x.dtype;
  const bool quantized = bool(p.operand);
  const Array token_count = p.TokenCount();
  auto floats_at = [&](void* data, int width) {
    return Matrix{{data, dtype, int64_t{p.tokens} * width}, width};
  };
  auto operand_at = [&](void* data, int width, const Projection& next) {
    if (!quantized) return QuantizedOut{};
    const bool integer = next.weight.dtype == DType::kInt8;
    return QuantizedOut{{data, next.weight.dtype, int64_t{p.tokens} * width},
                        {},
                        integer ? p.Reserve(1, context, DType::kFloat32) : Array{},
                        integer};
  };
  auto only_operand_at = [&](void* data, int width, const Projection& next) {
    return Rows{floats_at(quantized ? nullptr : data, width), operand_at(data, width, next)};
  };
  // Buffers whose lives do not overlap share memory; attention's result borrows the layer's.
  void* const wide = p.Reserve(std::max(3 * p.width, p.inner), context).data;
  const Rows x{{p.x, p.width}, p.operand}, out{{p.out, p.width}, p.next_operand};
  const Rows qkv{floats_at(wide, 3 * p.width)}, inner = only_operand_at(wide, p.inner, p.down);
  const Rows attended = only_operand_at(p.out.data, p.attention_terms * p.width, p.attention_out);
  const Rows normed{
      p.Reserve(p.width, context),
      operand_at(p.Reserve(quantized * p.width, context, DType::kInt8).data, p.width, p.up)};

  // Each kernel runs the other way from the last, so it starts on rows that are still in L2.
  auto project = [&](const Rows& from, const Projection& by, const Rows& to, const Matrix& residual,
                     Activation activation, bool descending) {
    const int k = from.floats.stride, n = to.floats.stride;
    GemmParams gemm{.groups = p.groups,
                    .m = p.tokens,
                    .n = n,
                    .k = k,
                    .a = from.Operand(),
                    .b = {by.weight, quantized ? k : n},
                    .a_scales = {from.quantized.row_scales, 1},
                    .b_scales = by.weight_scales,
                    .c = residual,
                    .out = to.floats,
                    .quantized = to.quantized,
                    .transpose_b = quantized,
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
  const auto to_qkv = project(x, p.qkv, qkv, {}, Activation::kNone, p.descending);
  AttentionParams attention = p.Attending(qkv.floats, attended.Operand());
  ReserveScratch(attention, context);
  const auto to_normed =
      project(attended, p.attention_out, normed, x.floats, Activation::kNone, p.descending);
  const auto to_inner = project(normed, p.up, inner, {}, p.activation, !p.descending);
  const auto to_out = project(inner, p.down, out, normed.floats, Activation::kNone, p.descending);

  Gemm(to_qkv, context);
  Attention(attention, context);
  Gemm(to_normed, context);
  Gemm(to_inner, context);
  Gemm(to_out, context);
  if (p.zero_spare_rows) ClearSpareRows(p.out, p.groups, p.tokens, p.width, token_count, context);
}

}  // namespace fb
