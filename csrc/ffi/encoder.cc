#include "kernels/encoder/encoder.h"

#include "ffi/layers.h"
#include "ffi/ops.h"
#include "ffi/relative_bias.h"
#include "kernels/common/clear.h"

namespace fb {
namespace {

struct ActivationStacks {
  Stack qkv, attended, attention_projected, normed, slopes, activated, output_projected, statistics;

  LayerActivations operator[](int i) const {
    return {qkv[i],    attended[i],  attention_projected[i], normed[i],
            slopes[i], activated[i], output_projected[i],    statistics[i]};
  }
};

// `prefix` is that of the names of what the forward call saves.
ActivationStacks ReadActivations(const Call& call, const std::string& prefix,
                                 const Layers& layers) {
  const EncoderLayerParams& p = layers.common;
  auto rows = [&](const char* name, int width) {
    return Stack(call, prefix + name, layers.count, {p.tokens, width}, {p.x.dtype});
  };
  return {
      rows("qkv", 3 * p.width),
      rows("attended", p.width),
      rows("attention_projected", p.width),
      rows("normed", p.width),
      rows("slopes", p.inner),
      rows("activated", p.inner),
      rows("output_projected", p.width),
      Stack(call, prefix + "statistics", layers.count, {p.tokens, p.heads, 2}, {DType::kFloat32})};
}

// Those of the parameters.
struct GradientStacks {
  ProjectionStacks qkv, attention_out, up, down;
  Stack relative_bias;

  LayerGradients operator[](int i) const {
    return {.qkv = qkv[i],
            .attention_out = attention_out[i],
            .up = up[i],
            .down = down[i],
            .relative_bias = relative_bias[i]};
  }
};

GradientStacks ReadGradients(const Call& call, const Layers& layers) {
  const EncoderLayerParams& p = layers.common;
  auto of = [&](const std::string& name, const Dimensions& shape) {
    return Stack::Optional(call, "d_" + name, layers.count, shape);
  };
  auto projection = [&](const std::string& name, int in, int out, const std::string& norm = "") {
    return ProjectionStacks{.weight = of(name + "_weight", {in, out}),
                            .bias = of(name + "_bias", {out}),
                            .gamma = of(norm + "_gamma", {out}),
                            .beta = of(norm + "_beta", {out})};
  };
  return {.qkv = projection("qkv", p.width, 3 * p.width),
          .attention_out = projection("out", p.width, p.width, "attention"),
          .up = projection("up", p.width, p.inner),
          .down = projection("down", p.inner, p.width, "output"),
          .relative_bias = of("relative_bias", RelativeBiasShape(p))};
}

// The layers of a call, with their inputs, activations and dropout. What is not saved is in
// scratch.
class TrainingLayers {
 public:
  TrainingLayers(const Call& call, const std::string& prefix, const Layers& layers,
                 Context& context)
      : layers_(layers),
        rates_{call.Double("probabilities_rate"), call.Double("attention_output_rate"),
               call.Double("output_rate")} {
    const EncoderLayerParams& p = layers.common;
    relative_bias_ = Stack::Optional(call, "relative_bias", layers.count, RelativeBiasShape(p),
                                     {DType::kFloat32});
    if (std::ranges::count(rates_, 0) < kSites) {
      seeds_ = Stack(call, "dropout_seeds", layers.count, {kSites, 2}, {DType::kUInt32});
    }
    if (call.Has(prefix + "qkv")) {
      activations_ = ReadActivations(call, prefix, layers);
    } else {
      scratch_activations_ = ReserveActivations(p, context);
    }
    states_ = Stack::Optional(call, prefix + "states", layers.count - 1, {p.tokens, p.width},
                              {p.x.dtype});
    if (!states_) {
      for (Array& state : scratch_states_) state = p.Reserve(p.width, context);
    }
  }

  bool HasActivations() const { return bool(activations_.qkv); }

  // The result of any layer but the last.
  Array State(int index) const { return states_ ? states_[index] : scratch_states_[index % 2]; }

  // With no `out`.
  TrainingLayer operator[](int index) const {
    TrainingLayer p{layers_[index], HasActivations() ? activations_[index] : scratch_activations_};
    if (index > 0) p.x = State(index - 1);
    p.relative_bias = relative_bias_[index];
    // Each group has seeds of its own, so it numbers its own rows.
    auto dropout = [&](int site, int rows) {
      Dropout dropout = Dropout::WithRate(rates_[site]);
      if (rates_[site] == 0) return dropout;
      dropout.seed = seeds_[index].Offset(2 * site);
      dropout.period = rows;
      return dropout;
    };
    p.probabilities_dropout = dropout(0, 1);
    p.attention_dropout = dropout(1, p.tokens);
    p.output_dropout = dropout(2, p.tokens);
    return p;
  }

 private:
  static constexpr int kSites = 3;  // Of dropout, in a layer.

  const Layers& layers_;
  const double rates_[kSites];
  Stack relative_bias_, seeds_, states_;
  ActivationStacks activations_;
  LayerActivations scratch_activations_;
  Array scratch_states_[2];
};

// An optional buffer like x.
Array ReadRows(const Call& call, const std::string& name, const EncoderLayerParams& p) {
  return call.Optional(name, {p.tokens, p.width}, {p.x.dtype});
}

}  // namespace

void EncoderOp(const Call& call, Context& context) {
  const Layers layers = ReadLayers(call);
  const TrainingLayers training(call, "", layers, context);
  const EncoderLayerParams& p = layers.common;
  const Array out = ReadRows(call, "out", p);
  for (int index = 0; index < layers.count; ++index) {
    TrainingLayer layer = training[index];
    layer.out = index + 1 < layers.count ? training.State(index) : out;
    LayerForward(layer, context);
  }
  ClearSpareRows(out, p.groups, p.tokens, p.width, p.TokenCount(), context);
}

void EncoderBackwardOp(const Call& call, Context& context) {
  Require(call.Has("saved_states"), "the layers' inputs were not saved");
  const Layers layers = ReadLayers(call);
  const TrainingLayers training(call, "saved_", layers, context);
  const GradientStacks gradients = ReadGradients(call, layers);
  const EncoderLayerParams& p = layers.common;
  const Array d_out = ReadRows(call, "d_out", p), d_x = ReadRows(call, "d_x", p);
  const Array d_state = d_x ? d_x : p.Reserve(p.width, context);
  for (int index = layers.count - 1; index >= 0; --index) {
    const TrainingLayer layer = training[index];
    LayerGradients d = gradients[index];
    d.out = index + 1 < layers.count ? d_state : d_out;
    d.x = index > 0 ? d_state : d_x;
    if (!training.HasActivations()) LayerForward(layer, context);
    LayerBackward(layer, d, context);
  }
  if (d_x) ClearSpareRows(d_x, p.groups, p.tokens, p.width, p.TokenCount(), context);
}

}  // namespace fb
