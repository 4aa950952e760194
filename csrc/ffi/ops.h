// The ops. Each turns a call's buffers into Params and runs them through the registry.
#pragma once

#include <string_view>

#include "ffi/call.h"
#include "kernels/common/row_norm.h"
#include "kernels/gemm/gemm.h"

namespace fb {

void LayerNormOp(const Call& call, Context& context);
void QuantizeOp(const Call& call, Context& context);
void EmbeddingOp(const Call& call, Context& context);
void LinearOp(const Call& call, Context& context);
void GemmOp(const Call& call, Context& context);
void PackedAttentionOp(const Call& call, Context& context);
void PaddedAttentionOp(const Call& call, Context& context);
void UnpackOp(const Call& call, Context& context);
void EncoderLayerOp(const Call& call, Context& context);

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
    {"encoder_layer", EncoderLayerOp},
};

// The XLA FFI handler of kOps[index].
void* Handler(size_t index);

// Parts of calls that several ops have.
RowNormParams ReadRowNorm(const Call& call, bool interleaved = false);
Activation ReadActivation(const Call& call);

}  // namespace fb
