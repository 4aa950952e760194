// Cuts attention into work items: one tile of one sequence's queries, for one head.
//
// Lengths are known only on the device, and a list of items would cost a kernel of its own. But a
// persistent block asks for items in rising order, so a warp can find them by walking through the
// sequences once, 32 at a time.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/device/numeric.cuh"
#include "kernels/runtime/launch.cuh"

namespace fb {

struct alignas(16) WorkItem {
  int group, head;
  int origin;   // The first token of the sequence.
  int first;    // The position of the tile's first query.
  int rows;     // How many rows to write; 0 if there is no more work.
  int queries;  // How many of them are real. The rest are zeros.
  int keys;     // The sequence's length in keys; 0 if there is no real query.
};

// Which packed sequences a kernel takes. The one whose `least` is 0 also zeroes the spare rows.
struct Lengths {
  int least = 0, most = INT_MAX;
};

// All lanes of a warp call this together, and get the same answers.
template <int kTileRows>
class WorkFinder {
 public:
  FB_DEVICE WorkFinder(const AttentionParams& p, int max_items, Lengths lengths = {})
      : p_(p), max_items_(max_items), lengths_(lengths) {
    Fetch(0);
  }

  // Walks to the end, and tells whether any sequence is not among its lengths.
  FB_DEVICE bool SkipsAny() {
    while ((window_ += 32) < Segments()) Read();
    return __any_sync(kAllLanes, skipped_);
  }

  // `index` must not be less than in the last call.
  FB_DEVICE WorkItem Find(int index) {
    // Malformed offsets may overlap, and would otherwise make work without bound.
    if (index >= max_items_) return {};
    unsigned beyond;
    while (!(beyond = __ballot_sync(kAllLanes, index < items_end_))) {
      window_ += 32;
      if (window_ >= Segments()) return {};
      Read();
    }
    const int lane = __ffs(beyond) - 1;
    auto from_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    const int rows = from_lane(rows_), tiles = CeilDiv(rows, kTileRows);
    // A head's tiles are consecutive, so that blocks running together share its keys in L2.
    const unsigned local = index - from_lane(items_begin_);
    const int head = local / tiles, first = (tiles - 1 - (local - head * tiles)) * kTileRows;
    const int queries = min(max(from_lane(queries_) - first, 0), kTileRows);
    const int keys = from_lane(keys_);
    return {from_lane(group_),
            head,
            from_lane(origin_),
            first,
            min(rows - first, kTileRows),
            queries,
            queries > 0 ? keys : 0};
  }

 private:
  // A packed group has its sequences, and a run of spare rows before and after them.
  FB_DEVICE int SegmentsPerGroup() const { return p_.cu_seqlens ? p_.sequences + 2 : 1; }
  FB_DEVICE int Segments() const { return p_.groups * SegmentsPerGroup(); }

  // A lane's segment in a window: its group, and its index in that. The group is -1 past the end.
  FB_DEVICE int2 Locate(int window) const {
    int segment = window + Lane();
    if (segment >= Segments()) return {-1, 0};
    if (p_.descending) segment = Segments() - 1 - segment;
    const int group = p_.groups == 1 ? 0 : unsigned(segment) / SegmentsPerGroup();
    return {group, segment - group * SegmentsPerGroup()};
  }

  // Starts to load a window's offsets, or its lengths. With short sequences every item is in a new
  // window, so this runs one ahead.
  FB_DEVICE void Fetch(int window) {
    const auto [group, i] = Locate(window);
    if (group < 0) return;
    if (p_.cu_seqlens) {
      const int* offsets = p_.cu_seqlens.Group<const int>(group);
      fetched_ = {i == 0 ? 0 : offsets[i - 1], i > p_.sequences ? p_.tokens : offsets[i]};
    } else {
      fetched_ = {p_.query_length ? *p_.query_length.Group<const int>(group) : p_.tokens,
                  p_.key_length ? *p_.key_length.Group<const int>(group) : p_.key_tokens};
    }
  }

  // Gives each lane its segment of the current window, and the range of its items.
  FB_DEVICE void Read() {
    const auto [group, i] = Locate(window_);
    group_ = group;
    if (p_.cu_seqlens) {
      origin_ = min(max(fetched_.x, 0), p_.tokens);
      const int length = min(max(fetched_.y, origin_), p_.tokens) - origin_;
      queries_ = keys_ = 0 < i && i <= p_.sequences ? length : 0;
      rows_ = p_.zero_spare_rows ? length : queries_;
      if ((lengths_.least > 0 && keys_ < lengths_.least) || keys_ > lengths_.most)
        rows_ = 0, skipped_ |= group >= 0;
    } else {
      rows_ = p_.tokens;
      queries_ = min(max(fetched_.x, 0), p_.tokens);
      keys_ = min(max(fetched_.y, 0), p_.key_tokens);
    }
    if (group < 0) rows_ = 0;
    Fetch(window_ + 32);

    const int before = __shfl_sync(kAllLanes, items_end_, 31);
    const int items = CeilDiv(rows_, kTileRows) * p_.heads;
    int sum = items;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int lower = __shfl_up_sync(kAllLanes, sum, step);
      if (Lane() >= step) sum = min(sum + lower, max_items_);
    }
    items_end_ = min(before + sum, max_items_);
    const int previous_end = __shfl_up_sync(kAllLanes, items_end_, 1);
    items_begin_ = Lane() == 0 ? before : previous_end;
  }

  const AttentionParams& p_;
  const int max_items_;
  const Lengths lengths_;
  bool skipped_ = false;
  int window_ = -32;
  int2 fetched_ = {};
  int group_ = 0, origin_ = 0, rows_ = 0, queries_ = 0, keys_ = 0;
  int items_begin_ = 0, items_end_ = 0;
};

// Calls `f(item)` for the items of one of several persistent workers, and last for an empty one.
// They claim items from a zeroed counter, or if that is null take them in turn.
template <int kTileRows, class F>
FB_DEVICE void ForEachItem(WorkFinder<kTileRows>& finder, int worker, int workers, int* counter,
                           int tile_keys, F f) {
  int index = worker, place = worker;
  WorkItem item = finder.Find(index);
  WaitForPreviousKernel();
  while (true) {
    auto claim = [&] {
      if (!counter) {
        // Workers move one place on in each round. Otherwise the first tiles of padded sequences,
        // which hold the real tokens, would all go to the same ones.
        const bool wraps = ++place == workers;
        index += wraps ? 1 : workers + 1;
        if (wraps) place = 0;
      } else if (Lane() == 0) {
        index = atomicAdd(counter, 1);
      }
    };
    // A short item cannot hide the claim's latency behind it, and a long one should not hoard.
    const bool is_short = item.keys <= tile_keys;
    if (is_short) claim();
    f(item);
    if (item.rows == 0) return;
    if (!is_short) claim();
    item = finder.Find(__shfl_sync(kAllLanes, index, 0) + (counter ? workers : 0));
  }
}

}  // namespace fb
