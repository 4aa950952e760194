#include "kernels/attention/portable.cuh"

namespace fb {

Table<AttentionParams> AttentionKernelsSm80() {
  return {{{"attention_sm80", kFloatDTypes | kInt8DType, 80, kAnyLaterSm},
           portable_attention::Launch<Sm80>}};
}

}  // namespace fb
