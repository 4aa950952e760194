#include "kernels/attention/attention.h"

namespace fb {

const Table<AttentionParams>& AttentionKernels() {
  static const auto table = Concatenate<AttentionParams>({
#if FB_HOPPER
      AttentionKernelsSm90(),
#endif
#if FB_AMPERE
      AttentionKernelsSm80(),
#endif
      AttentionKernelsSm75(),
  });
  return table;
}

void ReserveScratch(AttentionParams& p, Context& context) {
  p.work_counter = static_cast<int*>(context.ZeroedScratch(kWorkCounters * sizeof(int)));
}

void CheckLimits(const AttentionParams& p, int tile_rows) {
  if (p.head_size > kMaxHeadSize) {
    throw NoKernel("the head size is " + std::to_string(p.head_size) +
                   ", and kernels take at most " + std::to_string(kMaxHeadSize));
  }
  if (p.MaxWorkItems(tile_rows) > kMaxExtent)
    throw NoKernel("there are over 2^30 sequences times heads");
}

void Attention(const AttentionParams& p, Context& context) {
  CheckLimits(p);
  Run(Select(AttentionKernels(), p, context), p, context);
}

}  // namespace fb
