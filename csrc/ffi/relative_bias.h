// Reads the size of an op's optional "relative_bias".
#pragma once

#include "ffi/call.h"

namespace fb {

// The farthest distance that has an entry of its own, or 0 if there is no bias.
inline int ReadReach(const Call& call) {
  const std::string name = "relative_bias";
  return call.Has(name) && call.Rank(name) > 0 ? call.Shape(name, call.Rank(name)).back() / 2 : 0;
}

// That of one layer's bias and of its gradient, for Params with `heads` and a `reach`.
Dimensions RelativeBiasShape(const auto& params) { return {params.heads, 2 * params.reach + 1}; }

}  // namespace fb
