#include "kernels/attention_backward/portable.cuh"

namespace fb {

Table<AttentionBackwardParams> AttentionBackwardKernelsSm75() {
  return {{{"attention_backward_sm75", kTuringDTypes, 75, kAnyLaterSm},
           attention_backward::LaunchPortable<Sm75>}};
}

}  // namespace fb
