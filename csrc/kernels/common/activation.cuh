// The activations and their derivatives. With kFast they are accurate to the rounding of 16 bits.
#pragma once

#include <utility>

#include "kernels/common/activation.h"
#include "kernels/common/numeric.cuh"

namespace fb {

// What an activation's argument must be multiplied by beforehand. Its scales take that up for free.
FB_DEVICE float ArgumentScale(Activation activation) {
  return activation == Activation::kGelu || activation == Activation::kGeluTanh ? 0.5f : 1.f;
}

// The GELUs take h = x / 2, and are h + h tanh(u) for a polynomial u.
template <bool kFast>
struct Activations {
  FB_DEVICE static float Tanh(float x) {
    if constexpr (!kFast) return tanhf(x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }

  FB_DEVICE static float Gelu(float h) {
    if constexpr (!kFast) return h * erfcf(-1.41421356f * h);
    return fmaf(h, Erf(h), h);
  }

  // With `coarse` it is a fit of the erf form too, within 3e-4, which is enough for 8 bits.
  FB_DEVICE static float GeluTanh(float h, bool coarse) {
    const float linear = coarse ? 1.6003142f : kLinear, cubic = coarse ? 0.2776072f : kCubic;
    return fmaf(h, Tanh(h * fmaf(cubic, h * h, linear)), h);
  }

  // Unlike fmaxf, this keeps NaN.
  FB_DEVICE static float Relu(float x) { return x < 0 ? 0 : x; }

  FB_DEVICE static float Silu(float x) {
    return kFast ? __fdividef(x, 1 + __expf(-x)) : x / (1 + expf(-x));
  }

  template <Activation kActivation>
  FB_DEVICE static float Apply(float x) {
    using enum Activation;
    return kActivation == kGelu       ? Gelu(x)
           : kActivation == kGeluTanh ? GeluTanh(x, false)
           : kActivation == kRelu     ? Relu(x)
           : kActivation == kSilu     ? Silu(x)
           : kActivation == kTanh     ? Tanh(x)
                                      : x;
  }

  // The derivative with respect to the unscaled argument. The hardware's tanh is too coarse for
  // 1 - tanh^2, so that comes from a sigmoid.
  template <Activation kActivation>
  FB_DEVICE static float Slope(float x) {
    using enum Activation;
    if constexpr (kActivation == kGelu) {
      const float below = kFast ? fmaf(0.5f, Erf(x), 0.5f) : 0.5f * erfcf(-1.41421356f * x);
      return fmaf(0.79788456f * x, Power(-2 * kLog2E * (x * x)), below);
    } else if constexpr (kActivation == kGeluTanh) {
      const float s = Sigmoid(2 * x * fmaf(kCubic, x * x, kLinear));
      return fmaf(s * (1 - s) * x, fmaf(6 * kCubic, x * x, 2 * kLinear), s);
    } else if constexpr (kActivation == kSilu) {
      const float s = Sigmoid(x);
      return fmaf(s * (1 - s), x, s);
    } else if constexpr (kActivation == kTanh) {
      const float s = Sigmoid(-2 * fabsf(x));
      return 4 * s * (1 - s);
    } else {
      return kActivation == kNone || x > 0;
    }
  }

 private:
  static constexpr float kLinear = 1.5957691f, kCubic = 0.2854193f;

  // A fit of erf(sqrt(2) h) that costs one hardware tanh, and keeps the GELU within 3e-5.
  FB_DEVICE static float Erf(float h) {
    const float s = fminf(h * h, 12.25f);
    return Tanh(h * (1.5950158f + s * (0.2960448f - 0.01124864f * s)));
  }

  FB_DEVICE static float Power(float x) { return kFast ? Exp2(x) : exp2f(x); }

  FB_DEVICE static float Sigmoid(float x) {
    return kFast ? Reciprocal(1 + Exp2(-kLog2E * x)) : 1 / (1 + expf(-x));
  }
};

// Calls `f.template operator()<activation>()`.
template <class F>
FB_DEVICE void VisitActivation(Activation activation, F f) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (... || (activation == Activation(kIndex) && (f.template operator()<Activation(kIndex)>(), 1)));
  }(std::make_integer_sequence<int, int(Activation::kTanh) + 1>());
}

}  // namespace fb
