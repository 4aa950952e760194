// An array of tokens, as attention and the ragged tensor maps see it.
#pragma once

#include "kernels/params/types.h"

namespace fb {

// [tokens, heads, head_size], where only the last axis must be contiguous.
struct Heads : Array {
  int64_t token_stride = 0, head_stride = 0;
  int64_t slab_stride = 32;  // From each 32 columns to the next; more if they are interleaved.

  bool IsInterleaved() const { return slab_stride != 32; }
  bool IsAligned() const { return Array::IsAligned(token_stride | head_stride); }

  template <class T>
  FB_HOST_DEVICE T* At(int group, int token, int head) const {
    return Group<T>(group) + token * token_stride + head * head_stride;
  }
};

}  // namespace fb
