// The calls that each portable kernel of attention, or of its gradient, is compiled for.
#pragma once

#include "kernels/attention/attention.h"

namespace fb {

// The first two take only 16 bits, in heads that pass HasAlignedHeads. Their blocks are persistent.
enum class Coverage {
  kPlain,    // No option but lengths.
  kMasked,   // A key mask, a window and dropout too.
  kGeneral,  // Every dtype, option and alignment.
};

constexpr Features FeaturesOf(Coverage coverage) {
  return coverage == Coverage::kPlain    ? kNoFeatures
         : coverage == Coverage::kMasked ? kKeyMaskAndWindow
                                         : kAllFeatures;
}

inline bool Covers(Coverage coverage, const AttentionParams& p) {
  return FeaturesOf(coverage).Includes(p.features()) &&
         !(coverage == Coverage::kPlain && p.dropout);
}

// Whether each head of these arrays is a run of aligned 16-byte units, near the next token's.
inline bool HasAlignedHeads(const AttentionParams& p, std::initializer_list<Heads> arrays) {
  return std::ranges::all_of(arrays, [&](const Heads& x) {
    return !x || (x.IsAligned() && !x.IsInterleaved() && x.token_stride < 1 << 23 &&
                  p.head_size * SizeOf(x.dtype) % 16 == 0);
  });
}

// Calls `f.template operator()<columns>()` with what the portable kernels pad a head to.
template <class F>
void VisitColumns(int head_size, F f) {
  if (head_size <= 32) return f.template operator()<32>();
  if (head_size <= 64) return f.template operator()<64>();
  f.template operator()<128>();
}

}  // namespace fb
