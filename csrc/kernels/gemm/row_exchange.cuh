// The layer norm of rows whose columns are spread over several blocks.
//
// Each block publishes the mean and the centred squares of its part of a row in global memory, and
// polls for the others'. Clusters could do this in shared memory, but those of 3 or 4 blocks leave
// multiprocessors idle, and would tie the row's width to the tile's.
//
// A message is one 8-byte word, so it needs no fence: its two lowest bits are a tag. The tag cycles
// through 1, 2 and 3 over two alternating slots that start zeroed, so it differs from what the slot
// held. A block writes round r + 2 only after it has read everyone's round r + 1, which they wrote
// after reading round r, so no message is overwritten unread.
//
// The blocks of a row have consecutive indices and must become resident together. That holds since
// the grid fits the GPU, and where other work takes part of it, since blocks start in index order.
#pragma once

#include <cuda/atomic>

#include "kernels/gemm/epilogue.cuh"

namespace fb {

// Shape is that of one block's tile.
template <class Shape>
struct RowExchange {
  static constexpr int kStrips = Shape::kStrips, kColumns = Shape::kColumns;
  using Slots = uint64_t[2][Shape::kRows];
  using Word = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

  Slots* parts;  // One for each column tile of the row.
  int part, width, round, warp;

  FB_DEVICE int Columns(int of_part) const { return min(kColumns, width - of_part * kColumns); }
  FB_DEVICE unsigned Tag() const { return round % 3 + 1; }
  FB_DEVICE Word Slot(int of_part, int r) const {
    const int row = Shape::StripStart(warp, r / 2) + StripRow(r % 2);
    return Word(parts[of_part][round % 2][row]);
  }

  // Turns a warp's values into (value - mean) / deviation. Those past the width must be 0.
  FB_DEVICE void Standardize(Accumulator<kStrips, kColumns>& acc, float epsilon) const {
    constexpr int kOwn = 2 * kStrips;
    const int columns = Columns(part);
    float mean[kOwn] = {}, squares[kOwn] = {}, shift[kOwn] = {};
    acc.ForEach([&](float x, int strip, int i) { mean[2 * strip + RowHalf(i)] += x; });
#pragma unroll
    for (int r = 0; r < kOwn; ++r) mean[r] = LaneSum<4>(mean[r]) / columns;
    acc.ForEach([&](float& x, int strip, int i) {
      x -= mean[2 * strip + RowHalf(i)];
      if (i / 4 * 8 < columns) squares[2 * strip + RowHalf(i)] += x * x;
    });
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      const uint32_t low = (__float_as_uint(LaneSum<4>(squares[r])) & ~3u) | Tag();
      const uint64_t message = uint64_t{__float_as_uint(mean[r])} << 32 | low;
      if (Lane() % 4 == 0) Slot(part, r).store(message, cuda::memory_order_relaxed);
      squares[r] = 0;
    }

    // The four lanes of a row share the reading. Moments are taken about this part's mean, whose
    // distance from the row's is itself part of the variance, so little cancels.
    constexpr int kAtOnce = kColumns == 64 ? 4 : kStrips == 1 ? 2 : 1;
    const int last = CeilDiv(width, kColumns) - 1;
    for (int first = Lane() % 4; first <= last; first += 4 * kAtOnce) {
      uint64_t messages[kAtOnce][kOwn];
      for (bool arrived = false; !arrived;) {
        arrived = true;
#pragma unroll
        for (int j = 0; j < kAtOnce * kOwn; ++j) {
          uint64_t& message = messages[j / kOwn][j % kOwn];
          message =
              Slot(min(first + j / kOwn * 4, last), j % kOwn).load(cuda::memory_order_relaxed);
          arrived &= message % 4 == Tag();
        }
      }
#pragma unroll
      for (int j = 0; j < kAtOnce * kOwn; ++j) {
        const int other = first + j / kOwn * 4, r = j % kOwn;
        if (other > last) break;
        const uint64_t message = messages[j / kOwn][r];
        const float count = Columns(other), distance = __uint_as_float(message >> 32) - mean[r];
        shift[r] += count * distance;
        squares[r] += __uint_as_float(message & ~3u) + count * distance * distance;
      }
    }
    __syncwarp();

    float scale[kOwn];
    const float share = 1.f / width;
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      const float distance = LaneSum<4>(shift[r]) * share;
      scale[r] = rsqrtf(LaneSum<4>(squares[r]) * share - distance * distance + epsilon);
      shift[r] = -distance * scale[r];
    }
    acc.ForEach([&](float& x, int strip, int i) {
      x = fmaf(x, scale[2 * strip + RowHalf(i)], shift[2 * strip + RowHalf(i)]);
    });
  }
};

}  // namespace fb
