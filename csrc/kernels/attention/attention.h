// out = softmax(scale * query @ key^T + bias, over visible keys) @ value, for each head.
//
// A group is one padded sequence, or with cu_seqlens a buffer of packed ones. Positions count from
// the start of a sequence. A query that sees no key gives zeros and a log-sum-exp of minus
// infinity, as do rows past a length or outside every sequence. Those rows, and the keys that a
// length or the key mask hides, may hold NaN. Lengths and offsets are clamped to the buffers.
//
// int8 input is multiplied in integers. The weights exp(score - the row's largest) are rounded to
// unsigned 8 bits, and the output is divided by their sum.
#pragma once

#include "kernels/common/quantized.h"
#include "kernels/common/registry.h"

namespace fb {

inline constexpr int kMaxHeadSize = 128;

// A side of a window that hides nothing.
inline constexpr int kUnlimited = 1 << 30;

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

// [heads, tokens, key_tokens], with a stride of 0 where it is broadcast.
struct PerScore : Array {
  int64_t head_stride = 0, query_stride = 0;
  int key_stride = 0;
};

// What a kernel is compiled for. Each includes the one before.
enum class Features {
  kPlain,  // Lengths and a positive scale.
  kMasks,  // The key mask and the window.
  kAll,    // Biases, a mask for each score, and any scale.
};

struct AttentionParams {
  int groups = 1, tokens = 0, key_tokens = 0, heads = 0, key_heads = 0, head_size = 0;
  Heads query, key, value;
  Heads out;  // In any floating-point or 8-bit dtype.
  // From floats to 8 bits, out may have several times the heads, and gets the result in each set.
  int copies = 1;
  Scales query_scale, key_scale, value_scale, out_scale;  // Positive scalars, for 8 bits.
  Array lse;  // Optional, dense float32 [tokens, heads].
  float scale = 1;
  Array traced_scale;  // Optional float32 scalar, which takes the place of `scale`.
  bool tf32 = false;   // Whether float32 operands may be rounded to TF32.

  // Packed input. No kernel of this call writes the offsets.
  Array cu_seqlens;  // int32 [sequences + 1].
  int sequences = 0;
  int max_seqlen = 0;           // A hint; 0 if there is none.
  bool zero_spare_rows = true;  // Else rows outside every sequence are left unwritten.

  // Padded input; each is optional.
  Array query_length, key_length;  // int32 scalars.
  Array key_mask;                  // uint32 words: key j is visible if its bit, j % 32, is set.
  PerScore bias;                   // Any floating-point dtype.
  PerScore mask;                   // Booleans, true where visible.

  // Query i sees the keys from i - window_left to i + window_right.
  int window_left = kUnlimited, window_right = kUnlimited;
  // Optional [heads, 2 * reach + 1], in any floating-point dtype, indexed by key minus query.
  Array relative_bias;
  int reach = 0;

  // Start from the last sequences, which are still in L2 if the previous kernel ended there.
  bool descending = false;
  int* work_counter = nullptr;  // Zeroed; set by ReserveScratch.

  DType dtype() const { return query.dtype; }

  Features features() const {
    if (scale <= 0 || traced_scale || bias || mask || relative_bias) return Features::kAll;
    const bool windowed = window_left < tokens || window_right < key_tokens;
    return key_mask || windowed ? Features::kMasks : Features::kPlain;
  }

  // An upper bound on the (query tile, head) pairs of well-formed input.
  int64_t MaxWorkItems(int tile_rows) const {
    return int64_t{groups} * heads *
           (CeilDiv(tokens, tile_rows) + (cu_seqlens ? sequences + 1 : 0));
  }
};

Table<AttentionParams> AttentionKernelsSm90();
Table<AttentionParams> AttentionKernelsSm80();
Table<AttentionParams> AttentionKernelsSm75();
const Table<AttentionParams>& AttentionKernels();

void ReserveScratch(AttentionParams& params, Context& context);
void Attention(const AttentionParams& params, Context& context);

}  // namespace fb
