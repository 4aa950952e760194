#include "kernels/layer_norm/layer_norm.h"

#include <functional>
#include <numeric>

#include "ffi/ops.h"
#include "kernels/elementwise/clear.h"

namespace fb {

RowNormParams ReadRowNorm(const Call& call, bool interleaved) {
  const Dimensions shape = call.Shape(call.OutName(), interleaved ? 3 : 2);
  const int64_t rows = shape[interleaved], width = interleaved ? 32 * shape[0] : shape[1];
  const Results results = ReadResults(call, shape);
  Require(!interleaved || (shape[2] == 32 && !results.floats), "the interleaved result is wrong");
  return {.groups = call.groups(),
          .rows = int(rows),
          .width = int(width),
          .row_count = ReadTokenCount(call),
          .gamma = call.Get("gamma", {width}),
          .beta = call.Optional("beta", {width}),
          .epsilon = call.Float("epsilon"),
          .is_rms = call.Flag("is_rms"),
          .out = results.floats,
          .sum = call.Optional("sum", {rows, width}),
          .bias = call.Optional("bias", {width}),
          .quantized = results.quantized,
          .interleaved = interleaved,
          .dropout = ReadDropout(call, {rows}, {rows, width})};
}

RowNormGradients ReadRowNormGradients(const Call& call, const RowNormParams& norm) {
  return {.out = call.Get("d_out", {norm.rows, norm.width}),
          .sum = call.Optional("d_sum", {norm.rows, norm.width}),
          .gamma = call.Gradient("gamma", {norm.width}),
          .beta = call.Gradient("beta", {norm.width})};
}

void ZeroSpareRows(const Call& call, std::initializer_list<const char*> results, Context& context) {
  const Array count = ReadTokenCount(call);
  const bool asks = call.Flag("zero_spare_rows"), leaves = call.Flag("leaves_spare_rows");
  if (!count || (call.Has("d_out") ? leaves : !asks)) return;
  for (const char* name : results) {
    if (!call.Has(name)) continue;
    const Dimensions shape = call.Shape(name, call.Rank(name));
    const int width = std::reduce(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies());
    ClearSpareRows(call.Get(name, shape), call.groups(), shape[0], width, count, context);
  }
}

static LayerNormParams ReadLayerNorm(const Call& call) {
  RowNormParams norm = ReadRowNorm(call, call.Int("interleaved"));
  norm.drops_input = norm.dropout && call.String("dropout_at") == "input";
  const Dimensions shape = call.Shape(call.OutName(), call.Rank(call.OutName()));
  const Array x = call.Get("x", shape, norm.interleaved ? kByteDTypes : LayerNormParams::kDTypes);
  return {.x = x,
          .residual = call.Optional("residual", shape, {x.dtype}),
          .x_scales = ReadScales(call, "x", {norm.rows}),
          .residual_scales = ReadScales(call, "residual", {norm.rows}),
          .norm = norm};
}

void LayerNormOp(const Call& call, Context& context) {
  LayerNorm(ReadLayerNorm(call), context);
  ZeroSpareRows(call, {"out", "sum"}, context);
}

// The layer norm's kernel, without the norm.
void QuantizeOp(const Call& call, Context& context) {
  const Dimensions shape = call.Shape("out", 2);
  const QuantizedOut out = ReadResults(call, shape).quantized;
  Require(bool(out), "out must have 8 bits");
  LayerNorm({.x = call.Get("x", shape),
             .norm = {.groups = call.groups(),
                      .rows = int(shape[0]),
                      .width = int(shape[1]),
                      .quantized = out}},
            context);
}

void LayerNormBackwardOp(const Call& call, Context& context) {
  const LayerNormParams p = ReadLayerNorm(call);
  const Dimensions shape{p.norm.rows, p.norm.width};
  RowNormGradients d = ReadRowNormGradients(call, p.norm);
  d.z = call.Optional("d_residual", shape);
  d.dropped = call.Optional("d_x", shape);
  d.bias = call.Gradient("bias", {p.norm.width});
  LayerNormBackward({p, d}, context);
  ZeroSpareRows(call, {"d_x", "d_residual"}, context);
}

}  // namespace fb
