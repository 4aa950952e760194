#include "kernels/attention/portable.cuh"

namespace fb {

Table<AttentionParams> AttentionKernelsSm75() {
  return {{{"attention_sm75", kTuringDTypes | kInt8DType, 75, kAnyLaterSm},
           portable_attention::Launch<Sm75>}};
}

}  // namespace fb
