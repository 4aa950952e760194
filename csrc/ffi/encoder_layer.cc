#include "kernels/encoder_layer/encoder_layer.h"

#include "ffi/layers.h"
#include "ffi/ops.h"
#include "ffi/relative_bias.h"

namespace fb {

Layers ReadLayers(const Call& call) {
  const Dimensions shape = call.Shape("x", 2), up = call.Shape("up_bias", 2);
  const int layers = up[0], inner = up[1], width = shape[1], heads = call.Int("heads");
  const int sequences = call.Shape("cu_seqlens", 1)[0] - 1;
  Require(layers > 0, "there are no layers");
  Require(heads > 0 && width % heads == 0, "the heads do not divide the width");
  Require(sequences >= 0, "cu_seqlens is empty");
  const Array x = call.Get("x", shape);
  const bool quantized = call.Has("operand");
  const int terms = quantized && call.Shape("out_weight", 3)[2] == 2 * int64_t{width} ? 2 : 1;

  auto vector = [&](const std::string& name, int64_t size, DTypeSet dtypes = kFloatDTypes) {
    return Stack(call, name, layers, {size}, dtypes);
  };
  auto projection = [&](const std::string& name, int64_t in, int64_t out, std::string norm = "") {
    std::string weight = name + "_weight";
    if (call.Has("rounded_" + weight)) weight = "rounded_" + weight;
    // Attention cannot find the scales that int8 takes.
    const DTypeSet bytes = name == "out" ? DTypeSet{DType::kFloat8} : kByteDTypes;
    return ProjectionStacks{quantized ? Stack(call, weight, layers, {out, in}, bytes)
                                      : Stack(call, weight, layers, {in, out}, {x.dtype}),
                            quantized ? vector(weight + "_scale", out, {DType::kFloat32}) : Stack(),
                            vector(name + "_bias", out),
                            norm.empty() ? Stack() : vector(norm + "_gamma", out),
                            norm.empty() ? Stack() : vector(norm + "_beta", out)};
  };
  return {.count = layers,
          .common = {.groups = call.groups(),
                     .tokens = int(shape[0]),
                     .width = width,
                     .inner = inner,
                     .heads = heads,
                     .x = x,
                     .cu_seqlens = call.Get("cu_seqlens", {sequences + 1}, {DType::kInt32}),
                     .sequences = sequences,
                     .max_seqlen = call.Int("max_seqlen"),
                     .reach = ReadReach(call),
                     .attention_terms = terms,
                     .activation = ReadActivation(call),
                     .epsilon = call.Float("epsilon"),
                     .tf32 = call.Int("tf32") != 0},
          .qkv = projection("qkv", width, 3 * int64_t{width}),
          .attention_out = projection("out", terms * width, width, "attention"),
          .up = projection("up", width, inner),
          .down = projection("down", inner, width, "output")};
}

EncoderLayerParams Layers::operator[](int index) const {
  Require(0 <= index && index < count, "the layer's index is out of range");
  EncoderLayerParams p = common;
  p.qkv = qkv[index], p.attention_out = attention_out[index];
  p.up = up[index], p.down = down[index];
  return p;
}

void EncoderLayerOp(const Call& call, Context& context) {
  EncoderLayerParams p = ReadLayers(call)[call.Int("index")];
  const Dimensions shape{p.tokens, p.width};
  auto operand = [&](const std::string& name) {
    if (!call.Has(name)) return QuantizedOut{};
    const bool integer = p.qkv.weight.dtype == DType::kInt8;
    return QuantizedOut{
        call.Get(name, shape, {p.qkv.weight.dtype}),
        {},
        integer ? call.Get(name + "_scale", {p.tokens}, {DType::kFloat32}) : Array{},
        integer};
  };
  p.out = call.Get("out", shape, {p.x.dtype});
  p.operand = operand("operand"), p.next_operand = operand("next_operand");
  p.relative_bias = call.Optional("relative_bias", RelativeBiasShape(p));
  p.zero_spare_rows = call.Int("zero_spare_rows") != 0;
  // A layer's five kernels alternate, so the next layer starts the other way.
  p.descending = call.Int("index") % 2 == 0;
  EncoderLayer(p, context);
}

}  // namespace fb
