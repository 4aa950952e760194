// The activations and their derivatives. With kFast they are accurate to the rounding of 16 bits.
#pragma once

#include <utility>

#include "kernels/device/numeric.cuh"
#include "kernels/params/parts.h"

namespace fb {

// The caller must multiply an activation's argument by this, which folds into alpha and the bias.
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

  // With one special function and not two, but only accurate enough for 8 bits.
  FB_DEVICE static float CoarseSilu(float x) { return fmaf(0.5f * x, Tanh(0.5f * x), 0.5f * x); }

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

  // The derivative with respect to the unscaled argument. Next to Apply, it shares its tanh.
  template <Activation kActivation>
  FB_DEVICE static float Derivative(float x) {
    using enum Activation;
    if constexpr (kActivation == kGelu && !kFast) {
      return 0.5f * erfcf(-1.41421356f * x) + 0.79788456f * x * expf(-2 * x * x);
    } else if constexpr (kActivation == kGelu) {
      const float s = FitSquare(x);
      return GeluDerivative(x, Erf(x), kFit0 / 2 + s * (1.5f * kFit1 + 2.5f * kFit2 * s));
    } else if constexpr (kActivation == kGeluTanh) {
      const float t = Tanh(x * fmaf(kCubic, x * x, kLinear));
      return GeluDerivative(x, t, fmaf(1.5f * kCubic, x * x, kLinear / 2));
    } else if constexpr (kActivation == kSilu) {
      const float s = kFast ? __fdividef(1, 1 + __expf(-x)) : 1 / (1 + expf(-x));
      return fmaf(s * (1 - s), x, s);
    } else if constexpr (kActivation == kTanh) {
      return fmaf(-Tanh(x), Tanh(x), 1);
    } else {
      return kActivation == kNone || x > 0;
    }
  }

 private:
  static constexpr float kLinear = 1.5957691f, kCubic = 0.2854193f;
  static constexpr float kFit0 = 1.5950158f, kFit1 = 0.2960448f, kFit2 = -0.01124864f;

  FB_DEVICE static float FitSquare(float h) { return fminf(h * h, 12.25f); }

  // A fit of erf(sqrt(2) h) that costs one hardware tanh, and keeps the GELU within 3e-5.
  FB_DEVICE static float Erf(float h) {
    const float s = FitSquare(h);
    return Tanh(h * (kFit0 + s * (kFit1 + kFit2 * s)));
  }

  // The derivative of h + h t with respect to x, for t = tanh(u), given half of du / dh.
  FB_DEVICE static float GeluDerivative(float h, float t, float half_du) {
    return fmaf(h * fmaf(-t, t, 1), half_du, fmaf(0.5f, t, 0.5f));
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
