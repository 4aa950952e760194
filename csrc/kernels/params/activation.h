// The activations that Params can name.
#pragma once

#include <cstdint>

namespace fb {

enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };

}  // namespace fb
