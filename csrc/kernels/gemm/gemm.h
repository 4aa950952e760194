// out = norm(activation(alpha * a @ b + bias) + beta * c), for each group. Accumulation is in 32
// bits, except that fp8 may use fewer if `tf32` is set.
#pragma once

#include "kernels/params/parts.h"
#include "kernels/runtime/registry.h"

namespace fb {

// Row-major, with `stride` elements from one row to the next.
struct Matrix : Array {
  int64_t stride = 0;

  bool IsAligned() const { return Array::IsAligned(stride); }
};

// The stages of an epilogue, in the order in which they run. Between the first two, every epilogue
// scales its columns and adds the bias.
enum class Stage {
  kScaleRows,        // By a_scales.
  kSaveDerivatives,  // Of the activation.
  kActivate,
  kAdd,       // beta * c.
  kMultiply,  // By c.
  kLayerNorm,
  kStoreFloats,
  kQuantize,
};

struct GemmParams {
  int groups = 1, m = 0, n = 0, k = 0;
  // [m, k] and [k, n], or the reverse if transposed, in one dtype. No kernel of this call writes b.
  // 8-bit ones are [m, k] and [n, k], with scales for their rows.
  Matrix a, b;
  Scales a_scales, b_scales;
  // Optional [m, n], not read where beta is 0. It has the dtype of a, or any if that has 8 bits.
  Matrix c;
  // [m, n], in any floating-point dtype. With `quantized` it is optional, but keeps its dtype.
  Matrix out;
  QuantizedOut quantized;
  // With a transposed floating-point operand there is no activation or norm.
  bool transpose_a = false, transpose_b = false;
  bool tf32 = false;  // Whether float32 operands, and sums of fp8, may be about as coarse as TF32.
  Array alpha, beta;  // Optional float32 scalars; 1 if absent.
  Array bias;         // Optional [n], in any floating-point dtype.
  Activation activation = Activation::kNone;
  // Optional [m, n] in the dtype of a: receives the activation's derivatives. Then there is no c,
  // norm or transposed operand.
  Matrix derivatives;
  bool multiplies = false;  // Whether c is a factor, and not added. Then b alone is transposed.

  // Optional [n], in any floating-point dtype. With a norm, out is dense.
  Array norm_gamma, norm_beta;
  float epsilon = 0;

  // Optional int32 scalar, which no kernel of this call writes. The rows of out from there on are
  // unspecified. They are skipped only if there is one group.
  Array row_count;

  // Gemm sets the rest: whether to start from the last rows, and the zeroed memory through which
  // blocks that share rows exchange their statistics.
  bool descending = false;
  void *moments = nullptr, *magnitudes = nullptr;

  DType dtype() const { return a.dtype; }

  FB_HOST_DEVICE bool Has(Stage stage) const {
    switch (stage) {
      case Stage::kScaleRows:
        return bool(a_scales);
      case Stage::kSaveDerivatives:
        return bool(derivatives);
      case Stage::kActivate:
        return activation != Activation::kNone;
      case Stage::kAdd:
        return c && !multiplies;
      case Stage::kMultiply:
        return multiplies;
      case Stage::kLayerNorm:
        return bool(norm_gamma);
      case Stage::kStoreFloats:
        return bool(out);
      case Stage::kQuantize:
        return bool(quantized);
    }
    return false;
  }

  // Whether a result depends on the others in its row.
  bool SpansRows() const { return norm_gamma || quantized.row_scales; }
};

template <>
inline constexpr bool kHasAdaRows<GemmParams> = true;

// The most blocks, of 128 rows each, that exchange row statistics, and the bytes they need a row.
inline constexpr int kMaxExchangingBlocks = kMostMultiprocessors;
inline constexpr int kMomentsBytesPerRow = 32, kMagnitudesBytesPerRow = 16;

// Launches one kernel, or two if none can fuse the norm or the quantisation. With two, the values
// are rounded to the dtype of out before they are quantised.
void Gemm(GemmParams params, Context& context);

}  // namespace fb
