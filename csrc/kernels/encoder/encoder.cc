#include "kernels/encoder/encoder.h"

#include "kernels/attention_backward/attention_backward.h"
#include "kernels/layer_norm/layer_norm.h"
#include "kernels/weight_gradient/weight_gradient.h"

namespace fb {
namespace {

using Projection = EncoderLayerParams::Projection;

// The Params of a layer's kernels, which both directions need.
struct Parts {
  const TrainingLayer& p;
  const LayerActivations& saved = p.saved;
  const Matrix x{p.x, p.width}, qkv{saved.qkv, 3 * p.width}, attended{saved.attended, p.width};
  const Matrix normed{saved.normed, p.width};
  const Matrix slopes{saved.slopes, p.inner}, activated{saved.activated, p.inner};

  // Products that follow a norm or attention start from the last rows, which are still in L2.
  GemmParams Product(const Matrix& from, const Projection& by, const Matrix& to, bool descending,
                     bool transposed = false) const {
    return {.groups = p.groups,
            .m = p.tokens,
            .n = int(to.stride),
            .k = int(from.stride),
            .a = from,
            .b = {by.weight, transposed ? from.stride : to.stride},
            .out = to,
            .transpose_b = transposed,
            .tf32 = p.tf32,
            .bias = transposed || by.gamma ? Array{} : by.bias,
            .row_count = p.groups == 1 ? p.TokenCount() : Array{},
            .descending = descending};
  }

  AttentionParams Attention(Context& context) const {
    AttentionParams attention = p.Attending(qkv, attended);
    attention.statistics = saved.statistics;
    attention.dropout = p.probabilities_dropout;
    attention.descending = false;
    ReserveScratch(attention, context);
    return attention;
  }

  LayerNormParams Norm(const Array& projected, const Projection& by, const Dropout& dropout,
                       const Array& residual, const Array& out) const {
    return {.x = projected,
            .residual = residual,
            .norm = {.groups = p.groups,
                     .rows = p.tokens,
                     .width = p.width,
                     .row_count = p.TokenCount(),
                     .gamma = by.gamma,
                     .beta = by.beta,
                     .epsilon = p.epsilon,
                     .out = out,
                     .bias = by.bias,
                     .dropout = dropout,
                     .drops_input = true}};
  }

  LayerNormParams AttentionNorm() const {
    return Norm(saved.attention_projected, p.attention_out, p.attention_dropout, x, normed);
  }

  LayerNormParams OutputNorm() const {
    return Norm(saved.output_projected, p.down, p.output_dropout, normed, p.out);
  }
};

}  // namespace

LayerActivations ReserveActivations(const EncoderLayerParams& p, Context& context) {
  auto rows = [&](int width) { return p.Reserve(width, context); };
  return {rows(3 * p.width), rows(p.width),
          rows(p.width),     rows(p.width),
          rows(p.inner),     rows(p.inner),
          rows(p.width),     p.Reserve(2 * p.heads, context, DType::kFloat32)};
}

void LayerForward(const TrainingLayer& p, Context& context) {
  const Context::ScratchScope scope(context);
  const Parts parts{p};
  const AttentionParams attention = parts.Attention(context);
  GemmParams up = parts.Product(parts.normed, p.up, parts.activated, true);
  up.activation = p.activation;
  up.slopes = parts.slopes;

  Gemm(parts.Product(parts.x, p.qkv, parts.qkv, true), context);
  Attention(attention, context);
  Gemm(parts.Product(parts.attended, p.attention_out, {p.saved.attention_projected, p.width}, true),
       context);
  LayerNorm(parts.AttentionNorm(), context);
  Gemm(up, context);
  Gemm(parts.Product(parts.activated, p.down, {p.saved.output_projected, p.width}, false), context);
  if (p.out) LayerNorm(parts.OutputNorm(), context);
}

void LayerBackward(const TrainingLayer& p, const LayerGradients& d, Context& context) {
  const Context::ScratchScope scope(context);
  const Parts parts{p};
  const AttentionParams attention = parts.Attention(context);
  // Buffers whose lives do not overlap share memory.
  const Matrix d_sum = p.Reserve(p.width, context), d_dropped = p.Reserve(p.width, context);
  const Matrix d_normed = p.Reserve(p.width, context), d_attended = d_normed;
  const Array wide = p.Reserve(std::max(3 * p.width, p.inner), context);
  const Matrix d_arguments{wide, p.inner}, d_qkv{wide, 3 * p.width};

  // Leaves the residual's gradient in d_sum, and returns the projection's.
  auto through_norm = [&](const LayerNormParams& norm, const Array& d_out, const Projection& d_by) {
    const bool drops = bool(norm.norm.dropout);
    LayerNormBackward({norm,
                       {.out = d_out,
                        .z = d_sum,
                        .dropped = drops ? d_dropped : Matrix{},
                        .gamma = d_by.gamma,
                        .beta = d_by.beta,
                        .bias = d_by.bias}},
                      context);
    return drops ? d_dropped : d_sum;
  };
  auto to_weights = [&](const DenseLayer& first, const DenseLayer& second) {
    WeightGradient({p.groups, p.tokens, {first, second}, p.TokenCount(), p.tf32}, context);
  };
  auto to_input = [&](const Matrix& d_y, const Projection& by, const Matrix& d_x, const Matrix& c,
                      bool multiplies = false) {
    GemmParams gemm = parts.Product(d_y, by, d_x, true, true);
    gemm.c = c;
    gemm.multiplies = multiplies;
    Gemm(gemm, context);
  };

  const Matrix d_output = through_norm(parts.OutputNorm(), d.out, d.down);
  to_input(d_output, p.down, d_arguments, parts.slopes, true);
  to_weights({parts.activated, d_output, d.down.weight},
             {parts.normed, d_arguments, d.up.weight, d.up.bias});
  to_input(d_arguments, p.up, d_normed, d_sum);

  const Matrix d_projected = through_norm(parts.AttentionNorm(), d_normed, d.attention_out);
  to_input(d_projected, p.attention_out, d_attended, {});
  AttentionBackward({.forward = attention,
                     .d_out = p.HeadsOf(d_attended),
                     .d_query = p.HeadsOf(d_qkv),
                     .d_key = p.HeadsOf(d_qkv, p.width),
                     .d_value = p.HeadsOf(d_qkv, 2 * p.width),
                     .d_relative_bias = d.relative_bias},
                    context);
  to_weights({parts.attended, d_projected, d.attention_out.weight},
             {parts.x, d_qkv, d.qkv.weight, d.qkv.bias});
  if (d.x) to_input(d_qkv, p.qkv, {d.x, p.width}, d_sum);
}

}  // namespace fb
