// One post-norm encoder layer on packed tokens, as a chain of the other ops' kernels.
//
// With 8-bit weights, each kernel also emits the operand that the next weight takes: fp8 as it is,
// and int8 rotated and with a scale for each token.
#pragma once

#include <optional>

#include "kernels/attention/attention.h"
#include "kernels/gemm/gemm.h"

namespace fb {

struct EncoderLayerParams {
  // A dense weight, its bias and, for a projection that ends in a norm, gamma and beta.
  struct Projection {
    Array weight;  // [in, out], or in 8 bits [out, in] with scales.
    Scales weight_scales;
    Array bias, gamma, beta;
  };

  int groups = 1, tokens = 0, width = 0, inner = 0, heads = 0;
  Array x, out;  // Dense [tokens, width].
  // x as the 8-bit operand of qkv, and optionally out as that of the next layer's.
  QuantizedOut operand, next_operand;
  Array cu_seqlens;  // int32 [sequences + 1].
  int sequences = 0, max_seqlen = 0;
  Array relative_bias;  // As in AttentionParams.
  int reach = 0;
  Projection qkv, attention_out, up, down;
  // 2 if an 8-bit attention_out has two terms, one after the other in depth.
  int attention_terms = 1;
  Activation activation = Activation::kGelu;
  float epsilon = 0;
  bool tf32 = false;
  bool zero_spare_rows = true;  // Else rows after the last sequence are unspecified.
  bool descending = false;      // The first kernel's direction; see GemmParams.

  Array TokenCount() const { return cu_seqlens.Offset(sequences); }

  // Scratch with a row for each token, by default in the dtype of x.
  Matrix Reserve(int columns, Context& context, std::optional<DType> dtype = {}) const {
    return {context.ScratchArray(groups, int64_t{tokens} * columns, dtype.value_or(x.dtype)),
            columns};
  }

  // The heads of a matrix, from a column on.
  Heads HeadsOf(const Matrix& matrix, int column = 0) const {
    return {matrix.Offset(column), matrix.stride, width / heads};
  }

  // The layer's attention, with nothing reserved.
  AttentionParams Attending(const Matrix& qkv, const Matrix& attended) const;
};

void EncoderLayer(const EncoderLayerParams& params, Context& context);

}  // namespace fb
