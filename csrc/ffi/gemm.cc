#include "ffi/ops.h"
#include "ffi/quantized.h"

namespace fb {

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

void GemmOp(const Call& call, Context& context) {
  GemmParams p = ReadProduct(call, "a", "b", "c", call.Int("transpose_a"), call.Int("transpose_b"));
  p.alpha = call.Optional("alpha", {}, {DType::kFloat32});
  p.beta = call.Optional("beta", {}, {DType::kFloat32});
  Gemm(p, context);
}

}  // namespace fb
