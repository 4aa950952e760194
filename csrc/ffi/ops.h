// The ops. Each turns a call's buffers into Params and runs them through the registry.
#pragma once

#include <string_view>

#include "ffi/call.h"
#include "kernels/gemm/gemm.h"
#include "kernels/layer_norm/row_norm.h"

namespace fb {

void LayerNormOp(const Call& call, Context& context);
void QuantizeOp(const Call& call, Context& context);
void EmbeddingOp(const Call& call, Context& context);
void LinearOp(const Call& call, Context& context);
void GemmOp(const Call& call, Context& context);
// These two serve their backward calls too.
void PackedAttentionOp(const Call& call, Context& context);
void PaddedAttentionOp(const Call& call, Context& context);

void UnpackOp(const Call& call, Context& context);

void LayerNormBackwardOp(const Call& call, Context& context);
void EmbeddingBackwardOp(const Call& call, Context& context);
void LinearBackwardOp(const Call& call, Context& context);

struct Op {
  std::string_view name;  // That of the primitive in Python.
  void (*run)(const Call&, Context&);
};

inline constexpr Op kOps[] = {
    {"layer_norm", LayerNormOp},
    {"quantize", QuantizeOp},
    {"embedding_layer_norm", EmbeddingOp},
    {"linear", LinearOp},
    {"gemm", GemmOp},
    {"packed_attention", PackedAttentionOp},
    {"padded_attention", PaddedAttentionOp},
    {"unpack", UnpackOp},
    {"layer_norm_backward", LayerNormBackwardOp},
    {"embedding_layer_norm_backward", EmbeddingBackwardOp},
    {"linear_backward", LinearBackwardOp},
    {"packed_attention_backward", PackedAttentionOp},
    {"padded_attention_backward", PaddedAttentionOp},
};

// Parts of calls that several ops have.
RowNormParams ReadRowNorm(const Call& call, bool interleaved = false);
RowNormGradients ReadRowNormGradients(const Call& call, const RowNormParams& norm);
GemmParams ReadProduct(const Call& call, const char* a, const char* b, const char* c,
                       bool transpose_a, bool transpose_b);

inline Array ReadTokenCount(const Call& call) {
  return call.Optional("token_count", {}, {DType::kInt32});
}

// Zeroes the rows past the token count in those of these results that the call has. A forward call
// must ask for that, and a backward one may say that nothing reads them.
void ZeroSpareRows(const Call& call, std::initializer_list<const char*> results, Context& context);

}  // namespace fb
