// A thread moves the same unit of several tokens, so that warps read and write runs of memory.
#include <algorithm>

#include "kernels/attention/copy_heads.h"
#include "kernels/common/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256, kTokens = 8;

// Each copy has blocks of its own for each group. They are numbered by copy, group, run of kTokens
// tokens, and last the units of a token.
template <class Unit>
__global__ void __launch_bounds__(kThreads)
    Kernel(const __grid_constant__ CopyHeadsParams p, int group_blocks) {
  const int part = blockIdx.x / group_blocks, group = part % p.groups;
  const CopyHeadsParams::Copy& copy = p.copies[part / p.groups];
  const int item_bytes = SizeOf(copy.to.dtype);
  const unsigned head_units = p.to_size * item_bytes / sizeof(Unit);
  const int64_t token_units = int64_t{copy.heads} * head_units;
  const int64_t index = int64_t{blockIdx.x % group_blocks} * kThreads + threadIdx.x;
  const int64_t first = index / token_units * kTokens, unit = index % token_units;
  const int head = unit / head_units, offset = unit % head_units * sizeof(Unit);
  const int tokens = RowCount(p.token_count, group, copy.tokens);
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (first >= tokens || (group > 0 && copy.to.group_stride == 0)) return;

  auto at = [&](const Heads& x, int i) {
    const int64_t item =
        group * x.group_stride + (first + i) * x.token_stride + head * x.head_stride;
    return reinterpret_cast<Unit*>(static_cast<char*>(x.data) + item * item_bytes + offset);
  };
  Unit values[kTokens] = {};
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first + i < tokens && offset < p.from_size * item_bytes) values[i] = *at(copy.from, i);
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first + i < tokens) *at(copy.to, i) = values[i];
  }
}

}  // namespace

void CopyHeads(const CopyHeadsParams& p, Context& context) {
  if (p.count == 0) return;
  const auto *const begin = p.copies, *const end = begin + p.count;
  const int item_bytes = SizeOf(begin->to.dtype);
  auto launch = [&]<class Unit>(Unit) {
    auto has_units = [&](const Heads& x) {
      return x.Array::IsAligned(x.token_stride | x.head_stride | p.from_size | p.to_size,
                                sizeof(Unit));
    };
    int64_t threads = 0;
    for (const auto* copy = begin; copy < end; ++copy) {
      if (!has_units(copy->from) || !has_units(copy->to)) return false;
      threads = std::max<int64_t>(threads, CeilDiv<int64_t>(copy->tokens, kTokens) * copy->heads *
                                               (p.to_size * item_bytes / sizeof(Unit)));
    }
    const int64_t group_blocks = CeilDiv(threads, kThreads);
    Launch(context, Kernel<Unit>, {group_blocks * p.groups * p.count, kThreads}, p,
           int(group_blocks));
    return true;
  };
  launch(uint32_t{}) || launch(uint16_t{}) || launch(uint8_t{});
}

}  // namespace fb
