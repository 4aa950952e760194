#include "kernels/attention/attention.h"

namespace fb {

void CheckLimits(const AttentionParams& p, int tile_rows) {
  if (p.head_size > kMaxHeadSize) {
    throw NoKernel("the head size is " + std::to_string(p.head_size) +
                   ", and kernels take at most " + std::to_string(kMaxHeadSize));
  }
  if (p.MaxWorkItems(tile_rows) > kMaxExtent)
    throw NoKernel("there are over 2^30 sequences times heads");
}

void Attention(AttentionParams p, Context& context) {
  CheckLimits(p);
  context.LaunchWhereLastEnded([&](bool descending) {
    p.descending = descending;
    RunWithScratch(AllGenerations<AttentionParams>(), p, context);
  });
}

}  // namespace fb
