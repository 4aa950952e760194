// out = norm(activation(alpha * a @ b + bias) + beta * c), accumulated in float32, for each group.
#pragma once

#include "kernels/common/registry.h"

namespace fb {

enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };

// Row-major, with `stride` elements from one row to the next.
struct Matrix : Array {
  int64_t stride = 0;

  bool IsAligned() const { return Array::IsAligned(stride); }
};

struct GemmParams {
  int groups = 1, m = 0, n = 0, k = 0;
  Matrix a;  // [m, k], or [k, m] if transposed.
  Matrix
      b;  // [k, n], or [n, k] if transposed, in the dtype of a. No kernel of this call writes it.
  Matrix c;    // Optional [m, n], in the dtype of a. It is not read where beta is 0.
  Matrix out;  // [m, n], in any floating-point dtype.
  bool transpose_a = false, transpose_b = false;
  bool tf32 = false;  // Whether float32 operands may be rounded to TF32.
  Array alpha, beta;  // Optional float32 scalars; 1 if absent.
  Array bias;         // Optional [n], in any floating-point dtype.
  Activation activation = Activation::kNone;

  // Optional [n], in any floating-point dtype. With a norm, out is dense.
  Array norm_gamma, norm_beta;
  float epsilon = 0;

  // Optional int32 scalar, for one group, which no kernel of this call writes. The rows of out from
  // there on are unspecified.
  Array row_count;
  // Start from the last rows, which are still in L2 if the previous kernel ended there.
  bool descending = false;

  // Set by ReserveScratch, and zeroed: blocks that share rows exchange their moments here.
  void* statistics = nullptr;

  DType dtype() const { return a.dtype; }
};

// The most blocks, of 128 rows each, that exchange row statistics, and the bytes they need a row.
inline constexpr int kMaxExchangingBlocks = 160;
inline constexpr int kStatisticsBytesPerRow = 32;

Table<GemmParams> GemmKernelsSm90();
Table<GemmParams> GemmKernelsSm80();
Table<GemmParams> GemmKernelsSm75();
const Table<GemmParams>& GemmKernels();

void ReserveScratch(GemmParams& params, Context& context);

// One kernel, or two where the chosen one cannot apply the norm.
void Gemm(GemmParams params, Context& context);

}  // namespace fb
