// How the tables' values combine: Finish(Join(...Join(kIdentity, first)..., last)).
//
// Derivative(own, others) is with respect to the value `own`, given the Join of the others.
#pragma once

#include "kernels/device/activation.cuh"
#include "kernels/embedding/embedding.h"

namespace fb {

struct AddValues {
  static constexpr float kIdentity = 0;
  FB_DEVICE static float Join(float a, float b) { return a + b; }
  FB_DEVICE static float Finish(float x) { return x; }
  FB_DEVICE static float Derivative(float, float) { return 1; }
};

struct AddThenGelu : AddValues {
  // Not inlined, because it is long, rarely used, and called for each of a thread's values.
  __device__ __noinline__ static float Finish(float x) { return Activations<false>::Gelu(x / 2); }
  FB_DEVICE static float Derivative(float own, float others) {
    return Activations<false>::Derivative<Activation::kGelu>((own + others) / 2);
  }
};

struct MultiplyValues : AddValues {
  static constexpr float kIdentity = 1;
  FB_DEVICE static float Join(float a, float b) { return a * b; }
  FB_DEVICE static float Derivative(float, float others) { return others; }
};

#pragma nv_exec_check_disable
template <class F>
FB_HOST_DEVICE void VisitCombine(Combine combine, F f) {
  if (combine == Combine::kAdd) return f(AddValues{});
  combine == Combine::kAddGelu ? f(AddThenGelu{}) : f(MultiplyValues{});
}

}  // namespace fb
