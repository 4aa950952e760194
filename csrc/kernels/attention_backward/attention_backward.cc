#include "kernels/attention_backward/attention_backward.h"

namespace fb {

AttentionParams Transposed(AttentionParams p) {
  std::swap(p.tokens, p.key_tokens);
  std::swap(p.heads, p.key_heads);
  std::swap(p.query_length, p.key_length);
  std::swap(p.window_left, p.window_right);
  for (PerScore* x : {&p.bias, &p.mask}) std::swap(x->query_stride, x->key_stride);
  p.key_mask = {};
  p.relative_step = -p.relative_step;
  p.descending = !p.descending;
  p.work_counter += kKeysCounter;
  return p;
}

void AttentionBackward(const AttentionBackwardParams& p, Context& context) {
  constexpr int kLeastTileRows = 16;
  CheckLimits(p.forward, kLeastTileRows);
  CheckLimits(Transposed(p.forward), kLeastTileRows);
  RunWithScratch(AllGenerations<AttentionBackwardParams>(), p, context);
}

}  // namespace fb
