#include "kernels/attention_backward/portable.cuh"

namespace fb {

Table<AttentionBackwardParams> AttentionBackwardKernelsSm80() {
  return {{{"attention_backward_sm80", kFloatDTypes, 80, kAnyLaterSm},
           attention_backward::LaunchPortable<Sm80>}};
}

}  // namespace fb
