#include "ffi/ops.h"
#include "ffi/quantized.h"
#include "kernels/layer_norm/layer_norm.h"
#include "kernels/weight_gradient/weight_gradient.h"

namespace fb {
namespace {

GemmParams ReadProduct(const Call& call, const char* a, const char* b, const char* c,
                       bool transpose_a, bool transpose_b) {
  const Dimensions shape = call.Shape(call.OutName(), 2);
  const int m = shape[0], n = shape[1], k = call.Shape(a, 2)[transpose_a ? 0 : 1];
  auto matrix = [&](const char* name, int rows, int columns, bool transposed, DTypeSet dtypes) {
    if (transposed) std::swap(rows, columns);
    return Matrix{call.Get(name, {rows, columns}, dtypes), columns};
  };
  const Matrix first = matrix(a, m, k, transpose_a, kFloatDTypes | kByteDTypes);
  const bool bytes = kByteDTypes.contains(first.dtype);
  Require(!bytes || (!transpose_a && transpose_b), "8-bit operands must have their depth last");
  const Results results = ReadResults(call, shape);
  return {.groups = call.groups(),
          .m = m,
          .n = n,
          .k = k,
          .a = first,
          .b = matrix(b, k, n, transpose_b, {first.dtype}),
          .a_scales = ReadScales(call, a, m),
          .b_scales = ReadScales(call, b, n),
          .c = call.Has(c) ? matrix(c, m, n, false, bytes ? kFloatDTypes : DTypeSet{first.dtype})
                           : Matrix{},
          .out = {results.floats, n},
          .quantized = results.quantized,
          .transpose_a = transpose_a,
          .transpose_b = transpose_b,
          .tf32 = call.Int("tf32") != 0};
}

GemmParams ReadLinear(const Call& call) {
  GemmParams p = ReadProduct(call, "x", "weight", "residual", false, call.Has("weight_scale"));
  p.bias = call.Optional("bias", {p.n});
  p.activation = ReadActivation(call);
  p.arguments = {call.Optional("arguments", {p.m, p.n}, {p.dtype()}), p.n};
  if (call.Has("gamma")) {
    p.norm_gamma = call.Get("gamma", {p.n});
    p.norm_beta = call.Get("beta", {p.n});
    p.epsilon = call.Float("epsilon");
  }
  return p;
}

}  // namespace

Activation ReadActivation(const Call& call) {
  return call.Choice<Activation>("activation",
                                 {"none", "gelu", "gelu_tanh", "relu", "silu", "tanh"});
}

void LinearOp(const Call& call, Context& context) {
  GemmParams p = ReadLinear(call);
  ReserveScratch(p, context);
  Gemm(p, context);
}

void LinearBackwardOp(const Call& call, Context& context) {
  const GemmParams p = ReadLinear(call);
  const bool activates = p.activation != Activation::kNone;
  const Dimensions shape{p.m, p.n};
  const int64_t size = int64_t{p.m} * p.n;
  const Array arguments =
      activates || p.norm_gamma ? call.Get("saved_arguments", shape, {p.dtype()}) : Array{};
  const Array d_residual = call.Optional("d_residual", shape, {p.dtype()});
  // The cotangent on its way back to the product, and the memory for it.
  Array d_y = call.Get("d_out", shape), own;
  auto memory = [&] { return own = own ? own : context.ScratchArray(p.groups, size, p.dtype()); };

  if (p.norm_gamma) {
    const RowNormParams norm{
        .groups = p.groups, .rows = p.m, .width = p.n, .gamma = p.norm_gamma, .epsilon = p.epsilon};
    RowNormGradients d = ReadRowNormGradients(call, norm);
    d.z = d_y = d_residual ? d_residual : memory();
    Array term = arguments;
    if (activates) {
      term = context.ScratchArray(p.groups, size, p.dtype());
      Elementwise({p.groups, size, {}, arguments, p.activation, term}, context);
    }
    LayerNormBackward({{.x = term, .residual = p.c, .norm = norm}, d}, context);
  } else if (d_residual) {
    Elementwise({.groups = p.groups, .size = size, .x = d_y, .out = d_residual}, context);
  }
  if (activates || d_y.dtype != p.dtype()) {
    Elementwise({p.groups, size, d_y, arguments, p.activation, memory()}, context);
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
  WeightGradient({.groups = p.groups,
                  .rows = p.m,
                  .m = p.k,
                  .n = p.n,
                  .x = p.a,
                  .d_y = d_y,
                  .d_weight = call.Gradient("weight", {p.k, p.n}),
                  .d_bias = call.Gradient("bias", {p.n}),
                  .tf32 = p.tf32},
                 context);
}

void GemmOp(const Call& call, Context& context) {
  GemmParams p = ReadProduct(call, "a", "b", "c", call.Int("transpose_a"), call.Int("transpose_b"));
  p.alpha = call.Optional("alpha", {}, {DType::kFloat32});
  p.beta = call.Optional("beta", {}, {DType::kFloat32});
  ReserveScratch(p, context);
  Gemm(p, context);
}

}  // namespace fb
