// Under differentiation, linear saves its activation's "slopes" and, if it has a norm, the term
// "activated" that goes into it. The residual and the norm then take a kernel of their own, which
// on an H100 is faster than a product that also stores that term.
#include <utility>

#include "ffi/ops.h"
#include "kernels/common/elementwise.h"
#include "kernels/layer_norm/layer_norm.h"
#include "kernels/weight_gradient/weight_gradient.h"

namespace fb {
namespace {

GemmParams ReadLinear(const Call& call) {
  GemmParams p = ReadProduct(call, "x", "weight", "residual", false, call.Has("weight_scale"));
  p.bias = call.Optional("bias", {p.n});
  p.activation = ReadActivation(call);
  if (call.Has("gamma")) {
    p.norm_gamma = call.Get("gamma", {p.n});
    p.norm_beta = call.Get("beta", {p.n});
    p.epsilon = call.Float("epsilon");
  }
  return p;
}

// The norm of a saved term. It takes the bias too where it can, which spares that a rounding.
LayerNormParams NormOf(const GemmParams& p, const Array& activated) {
  return {.x = activated,
          .residual = p.c,
          .norm = {.groups = p.groups,
                   .rows = p.m,
                   .width = p.n,
                   .gamma = p.norm_gamma,
                   .beta = p.norm_beta,
                   .epsilon = p.epsilon,
                   .out = p.out,
                   .bias = p.activation == Activation::kNone ? p.bias : Array{}}};
}

}  // namespace

Activation ReadActivation(const Call& call) {
  return call.Choice<Activation>("activation",
                                 {"none", "gelu", "gelu_tanh", "relu", "silu", "tanh"});
}

void LinearOp(const Call& call, Context& context) {
  const GemmParams p = ReadLinear(call);
  const Array activated = call.Optional("activated", {p.m, p.n}, {p.dtype()});
  const LayerNormParams norm = NormOf(p, activated);
  GemmParams product = p;
  product.slopes = {call.Optional("slopes", {p.m, p.n}, {p.dtype()}), p.n};
  if (product.slopes || activated) product.c = {}, product.norm_gamma = product.norm_beta = {};
  if (activated) {
    product.out = {activated, p.n};
    if (norm.norm.bias) product.bias = {};
  }
  ReserveScratch(product, context);
  Gemm(product, context);
  if (activated) {
    LayerNorm(norm, context);
  } else if (p.c && !product.c) {
    Elementwise({p.groups, int64_t{p.m} * p.n, p.out, {}, p.c, p.out}, context);
  }
}

void LinearBackwardOp(const Call& call, Context& context) {
  const GemmParams p = ReadLinear(call);
  const Dimensions shape{p.m, p.n};
  const int64_t size = int64_t{p.m} * p.n;
  const Array slopes = call.Optional("saved_slopes", shape, {p.dtype()});
  Require(slopes || p.activation == Activation::kNone, "the slopes were not saved");
  const Array d_residual = call.Optional("d_residual", shape, {p.dtype()});
  Array d_bias = call.Gradient("bias", {p.n});
  // The cotangent on its way back to the product, and the memory for it.
  Array d_y = call.Get("d_out", shape), own;
  auto memory = [&] { return own = own ? own : context.ScratchArray(p.groups, size, p.dtype()); };

  if (p.norm_gamma) {
    const LayerNormParams norm = NormOf(p, call.Get("saved_activated", shape, {p.dtype()}));
    RowNormGradients d = ReadRowNormGradients(call, norm.norm);
    d.z = d_y = d_residual ? d_residual : memory();
    if (norm.norm.bias) d.bias = std::exchange(d_bias, {});
    LayerNormBackward({norm, d}, context);
  } else if (d_residual) {
    Elementwise({.groups = p.groups, .size = size, .x = d_y, .out = d_residual}, context);
  }
  if (slopes || d_y.dtype != p.dtype()) {
    Elementwise({p.groups, size, d_y, slopes, {}, memory()}, context);
    d_y = own;
  }

  if (const Array d_x = call.Optional("d_x", {p.m, p.k}, {p.dtype()})) {
    Gemm({.groups = p.groups,
          .m = p.m,
          .n = p.k,
          .k = p.n,
          .a = {d_y, p.n},
          .b = p.b,
          .out = {d_x, p.k},
          .transpose_b = true,
          .tf32 = p.tf32,
          .descending = true},
         context);
  }
  const DenseLayer layer{p.a, {d_y, p.n}, call.Gradient("weight", {p.k, p.n}), d_bias};
  WeightGradient({.groups = p.groups, .rows = p.m, .layers = {layer}, .tf32 = p.tf32}, context);
}

}  // namespace fb
