// An encoder layer for training, forward and backward, as chains of the other ops' kernels.
//
// Unlike in inference, its norms are kernels of their own, which apply the dropout. Their gradients
// make the sums again from the projections and the residuals.
#pragma once

#include "kernels/encoder_layer/encoder_layer.h"

namespace fb {

// What the backward reads besides the layer's input. All are dense, with a row for each token.
struct LayerActivations {
  Array qkv, attended, attention_projected, normed;
  Array slopes, activated, output_projected;  // The activation's derivatives, and its results.
  Array statistics;                           // Attention's.
};

// Rows after the last sequence are never read, and unspecified in all results.
struct TrainingLayer : EncoderLayerParams {
  LayerActivations saved;
  Dropout probabilities_dropout, attention_dropout, output_dropout;
};

// All but `out` are optional results. Those of parameters have any floating-point dtype.
struct LayerGradients {
  Array out, x;  // They may be the same memory.
  EncoderLayerParams::Projection qkv, attention_out, up, down;
  Array relative_bias;
};

// Scratch for a layer's activations.
LayerActivations ReserveActivations(const EncoderLayerParams& params, Context& context);

// Without an `out`, it only gives the activations.
void LayerForward(const TrainingLayer& layer, Context& context);
void LayerBackward(const TrainingLayer& layer, const LayerGradients& d, Context& context);

}  // namespace fb
