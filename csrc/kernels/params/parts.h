// The parts that several ops' Params have in common.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/params/types.h"

namespace fb {

enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };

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

// What 8-bit values are multiplied by: a float32 for each row, or one for all. 1 if absent.
struct Scales : Array {
  int stride = 0;

  FB_HOST_DEVICE float At(int group, int row = 0) const {
    return data ? Group<const float>(group)[row * stride] : 1.f;
  }
};

// An optional result in 8 bits, dense: x / scale, to nearest even, saturating at 127 or 448.
struct QuantizedOut : Array {
  Scales scale;  // One for all rows. No kernel of this call writes it.
  // Optional float32 [rows], written by the kernel. It replaces `scale`: each row gets the scale at
  // which its largest magnitude just fits, or NaN if the row holds a NaN.
  Array row_scales;
  // Whether each 64 columns are first multiplied by kron(H8, I4, H2) / 4, of Hadamard matrices, and
  // the column with the bits abcdef is moved to decabf.
  bool hadamard = false;

  // How many leading columns get the Hadamard transform.
  FB_HOST_DEVICE int HadamardColumns(int width) const {
    return hadamard && width % 8 == 0 ? width & ~63 : 0;
  }
};

// Rotary positions, for rows that are a token's heads. In each of the first `rotated_heads`,
// elements i and i + head_size / 2 turn as a pair by position * turns[i]. The other heads stay as
// they are.
struct Rotary {
  static constexpr int kMaxHeadSize = 256;

  Array positions;  // int32 [rows]. No kernel of this call writes them, or gamma.
  // Optional, in any floating-point dtype: the scale of an RMS norm of each rotated head, which
  // comes before the rotation. Its stride from head to head is head_size, or 0 if they share it.
  Array gamma;
  int gamma_stride = 0;
  float epsilon = 0;
  int head_size = 0, rotated_heads = 0;
  // Each pair's frequency, in units of 2^-32 of a turn, so that its multiples wrap exactly.
  uint32_t turns[kMaxHeadSize / 2] = {};

  FB_HOST_DEVICE explicit operator bool() const { return bool(positions); }
};

// A mask is given, or drawn from a seed and the number of each row (in attention, of each group).
struct Dropout {
  Array seed;  // uint32 [2].
  Array mask;  // Booleans, dense [rows, width], true where kept.
  // uint32 [rows]. Without them, the rows of all groups count from `first`, modulo `period`.
  Array numbers;
  uint32_t first = 0, period = 1;
  uint32_t limit = 0;  // An element is kept if its 16 random bits, shifted left by 16, reach this.
  float scale = 1;     // Of those that are kept.

  FB_HOST_DEVICE explicit operator bool() const { return seed || mask; }

  static Dropout WithRate(double rate) {
    return {.limit = uint32_t(std::min(std::nearbyint(rate * 0x1p16) * 0x1p16, 0x1p32 - 1)),
            .scale = rate < 1 ? float(1 / (1 - rate)) : 0};
  }
};

}  // namespace fb
