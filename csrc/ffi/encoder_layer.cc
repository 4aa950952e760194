#include "kernels/encoder_layer/encoder_layer.h"

#include "ffi/ops.h"

namespace fb {

void EncoderLayerOp(const Call& call, Context& context) {
  const Dimensions shape = call.Shape("out", 2), up = call.Shape("up_bias", 2);
  const int layers = up[0], inner = up[1], width = shape[1];
  const int index = call.Int("index"), heads = call.Int("heads");
  const int sequences = call.Shape("cu_seqlens", 1)[0] - 1;
  Require(0 <= index && index < layers, "the layer's index is out of range");
  Require(heads > 0 && width % heads == 0, "the heads do not divide the width");
  Require(sequences >= 0, "cu_seqlens is empty");
  const Array x = call.Get("x", shape);
  const bool quantized = call.Has("operand");
  const int terms = quantized && call.Shape("out_weight", 3)[2] == 2 * int64_t{width} ? 2 : 1;

  auto vector = [&](const std::string& name, int64_t size, DTypeSet dtypes = kFloatDTypes) {
    return call.Get(name, {layers, size}, dtypes).Offset(index * size);
  };
  auto projection = [&](const std::string& name, int64_t in, int64_t out, std::string norm = "") {
    const std::string weight = name + "_weight";
    // Attention cannot find the scales that int8 takes.
    const DTypeSet bytes = name == "out" ? DTypeSet{DType::kFloat8} : kByteDTypes;
    const Array stack = quantized ? call.Get(weight, {layers, out, in}, bytes)
                                  : call.Get(weight, {layers, in, out}, {x.dtype});
    return EncoderLayerParams::Projection{
        stack.Offset(index * in * out),
        {quantized ? vector(weight + "_scale", out, {DType::kFloat32}) : Array{}, 1},
        vector(name + "_bias", out),
        norm.empty() ? Array{} : vector(norm + "_gamma", out),
        norm.empty() ? Array{} : vector(norm + "_beta", out)};
  };
  const auto qkv = projection("qkv", width, 3 * int64_t{width});
  auto operand = [&](const std::string& name) {
    if (!call.Has(name)) return QuantizedOut{};
    const bool integer = qkv.weight.dtype == DType::kInt8;
    return QuantizedOut{
        call.Get(name, shape, {qkv.weight.dtype}),
        {},
        integer ? call.Get(name + "_scale", {shape[0]}, {DType::kFloat32}) : Array{},
        integer};
  };
  EncoderLayer({.groups = call.groups(),
                .tokens = int(shape[0]),
                .width = width,
                .inner = inner,
                .heads = heads,
                .x = x,
                .out = call.Get("out", shape, {x.dtype}),
                .operand = operand("operand"),
                .next_operand = operand("next_operand"),
                .cu_seqlens = call.Get("cu_seqlens", {sequences + 1}, {DType::kInt32}),
                .sequences = sequences,
                .max_seqlen = call.Int("max_seqlen"),
                .qkv = qkv,
                .attention_out = projection("out", terms * width, width, "attention"),
                .up = projection("up", width, inner),
                .down = projection("down", inner, width, "output"),
                .attention_terms = terms,
                .activation = ReadActivation(call),
                .epsilon = call.Float("epsilon"),
                .tf32 = call.Int("tf32") != 0,
                .zero_spare_rows = call.Int("zero_spare_rows") != 0,
                // A layer's five kernels alternate, so the next layer starts the other way.
                .descending = index % 2 == 0},
               context);
}

}  // namespace fb
