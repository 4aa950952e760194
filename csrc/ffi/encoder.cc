#include "kernels/encoder/encoder.h"

#include <functional>
#include <numeric>

#include "ffi/ops.h"
#include "ffi/relative_bias.h"
#include "kernels/common/clear.h"

namespace fb {
namespace {

// The layers of a call, whose parameters, activations and gradients are stacks.
class Stack {
 public:
  // `prefix` is that of the names of what the forward call saves. What it does not is in scratch.
  Stack(const Call& call, std::string prefix, Context& context)
      : call_(call), prefix_(std::move(prefix)), first_(ReadEncoderLayer(call, 0)) {
    if (!HasActivations()) scratch_ = ReserveActivations(first_, context);
    for (Array& state : states_) {
      if (!call.Has(prefix_ + "states")) state = Reserve(context);
    }
  }

  int layers() const { return call_.Shape("up_bias", 2)[0]; }
  bool HasActivations() const { return call_.Has(prefix_ + "qkv"); }

  // Like x.
  Array Rows(const std::string& name) const {
    return call_.Optional(name, {first_.tokens, first_.width}, {first_.x.dtype});
  }
  Array Reserve(Context& context) const { return first_.Reserve(first_.width, context); }
  void ClearSpare(const Array& rows, Context& context) const {
    ClearSpareRows(rows, first_.groups, first_.tokens, first_.width, first_.TokenCount(), context);
  }

  // The result of any layer but the last.
  Array State(int index) const {
    if (states_[0]) return states_[index % 2];
    return Part(prefix_ + "states", index, {first_.tokens, first_.width}, {first_.x.dtype},
                layers() - 1);
  }

  // With no `out`.
  TrainingLayer Layer(int index) const {
    TrainingLayer p{ReadEncoderLayer(call_, index), scratch_};
    if (index > 0) p.x = State(index - 1);
    if (call_.Has("relative_bias")) {
      p.relative_bias = Part("relative_bias", index, RelativeBiasShape(p));
    }
    auto saved = [&](const char* name, int width) {
      return Part(prefix_ + name, index, {p.tokens, width}, {p.x.dtype});
    };
    if (HasActivations()) {
      p.saved = {saved("qkv", 3 * p.width),
                 saved("attended", p.width),
                 saved("attention_projected", p.width),
                 saved("normed", p.width),
                 saved("slopes", p.inner),
                 saved("activated", p.inner),
                 saved("output_projected", p.width),
                 Part(prefix_ + "statistics", index, {p.tokens, p.heads, 2})};
    }
    // Each group has seeds of its own, so it numbers its own rows.
    auto dropout = [&](int site, const char* rate, int rows) {
      Dropout dropout = Dropout::WithRate(call_.Double(rate));
      if (call_.Double(rate) == 0) return dropout;
      dropout.seed = Part("dropout_seeds", index, {3, 2}, {DType::kUInt32}).Offset(2 * site);
      dropout.period = rows;
      return dropout;
    };
    p.probabilities_dropout = dropout(0, "probabilities_rate", 1);
    p.attention_dropout = dropout(1, "attention_output_rate", p.tokens);
    p.output_dropout = dropout(2, "output_rate", p.tokens);
    return p;
  }

  // Those of a layer's parameters.
  LayerGradients Gradients(const TrainingLayer& p, int index) const {
    auto of = [&](const std::string& name, const Dimensions& shape) {
      return call_.Has("d_" + name) ? Part("d_" + name, index, shape, kFloatDTypes) : Array{};
    };
    auto projection = [&](const std::string& name, int in, int out, const std::string& norm = "") {
      return EncoderLayerParams::Projection{of(name + "_weight", {in, out}),
                                            {},
                                            of(name + "_bias", {out}),
                                            of(norm + "_gamma", {out}),
                                            of(norm + "_beta", {out})};
    };
    return {.qkv = projection("qkv", p.width, 3 * p.width),
            .attention_out = projection("out", p.width, p.width, "attention"),
            .up = projection("up", p.width, p.inner),
            .down = projection("down", p.inner, p.width, "output"),
            .relative_bias = of("relative_bias", RelativeBiasShape(p))};
  }

 private:
  // One of a stack's entries, of which there is by default one for each layer.
  Array Part(const std::string& name, int index, Dimensions shape,
             DTypeSet dtypes = {DType::kFloat32}, int entries = 0) const {
    const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    shape.insert(shape.begin(), entries ? entries : layers());
    return call_.Get(name, shape, dtypes).Offset(index * size);
  }

  const Call& call_;
  const std::string prefix_;
  const EncoderLayerParams first_;
  LayerActivations scratch_;
  Array states_[2];
};

}  // namespace

void EncoderOp(const Call& call, Context& context) {
  const Stack stack(call, "", context);
  const Array out = stack.Rows("out");
  for (int index = 0; index < stack.layers(); ++index) {
    TrainingLayer layer = stack.Layer(index);
    layer.out = index + 1 < stack.layers() ? stack.State(index) : out;
    LayerForward(layer, context);
  }
  stack.ClearSpare(out, context);
}

void EncoderBackwardOp(const Call& call, Context& context) {
  Require(call.Has("saved_states"), "the layers' inputs were not saved");
  const Stack stack(call, "saved_", context);
  const Array d_x = stack.Rows("d_x"), d_state = d_x ? d_x : stack.Reserve(context);
  for (int index = stack.layers() - 1; index >= 0; --index) {
    const TrainingLayer layer = stack.Layer(index);
    LayerGradients d = stack.Gradients(layer, index);
    d.out = index + 1 < stack.layers() ? d_state : stack.Rows("d_out");
    d.x = index > 0 ? d_state : d_x;
    if (!stack.HasActivations()) LayerForward(layer, context);
    LayerBackward(layer, d, context);
  }
  if (d_x) stack.ClearSpare(d_x, context);
}

}  // namespace fb
