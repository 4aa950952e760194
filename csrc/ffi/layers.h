// Reads the buffers of an encoder, which are stacks with an entry for each layer.
#pragma once

#include <functional>
#include <numeric>

#include "ffi/call.h"
#include "kernels/encoder_layer/encoder_layer.h"

namespace fb {

// A buffer that is `entries` arrays of one shape, or is absent and then has absent entries.
class Stack {
 public:
  Stack() = default;
  Stack(const Call& call, const std::string& name, int entries, Dimensions shape,
        DTypeSet dtypes = kFloatDTypes)
      : entry_size_(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())) {
    shape.insert(shape.begin(), entries);
    all_ = call.Get(name, shape, dtypes);
  }

  static Stack Optional(const Call& call, const std::string& name, int entries,
                        const Dimensions& shape, DTypeSet dtypes = kFloatDTypes) {
    return call.Has(name) ? Stack(call, name, entries, shape, dtypes) : Stack();
  }

  explicit operator bool() const { return bool(all_); }
  Array operator[](int index) const { return all_ ? all_.Offset(index * entry_size_) : Array{}; }

 private:
  int64_t entry_size_ = 0;
  Array all_;
};

// The parameters of one projection in all layers, or their gradients.
struct ProjectionStacks {
  Stack weight, weight_scales, bias, gamma, beta;

  EncoderLayerParams::Projection operator[](int index) const {
    return {weight[index], {weight_scales[index], 1}, bias[index], gamma[index], beta[index]};
  }
};

// What inference and training both read: all but `out`, the relative bias and the 8-bit operands.
struct Layers {
  int count;
  EncoderLayerParams common;  // With no projections.
  ProjectionStacks qkv, attention_out, up, down;

  EncoderLayerParams operator[](int index) const;
};

Layers ReadLayers(const Call& call);

}  // namespace fb
