// Each thread copies the same Unit (1, 2 or 4 bytes) of several tokens, so accesses coalesce.
#include <algorithm>

#include "kernels/attention/copy_heads.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kAcross = 64, kRuns = 4, kTokens = 8;

// A block covers kAcross units of kRuns * kTokens tokens. The block index is [copy, group, token
// block, unit block].
template <class Unit>
__global__ void __launch_bounds__(kAcross* kRuns)
    Kernel(NextKernel next, const __grid_constant__ CopyHeadsParams p, unsigned token_blocks,
           unsigned unit_blocks) {
  const unsigned line = blockIdx.x / unit_blocks, part = line / token_blocks;
  const int group = part % p.groups;
  const CopyHeadsParams::Copy& copy = p.copies[part / p.groups];
  const int item_bytes = SizeOf(copy.to.dtype);
  const unsigned head_units = p.to_size * item_bytes / sizeof(Unit);
  const unsigned unit = blockIdx.x % unit_blocks * kAcross + threadIdx.x % kAcross;
  const int head = unit / head_units, offset = unit % head_units * sizeof(Unit);
  const int first = (line % token_blocks * kRuns + threadIdx.x / kAcross) * kTokens;
  const int tokens = RowCount(p.token_count, group, copy.tokens) - first;
  next.Release();
  WaitForPreviousKernel();
  if (tokens <= 0 || head >= copy.heads || (group > 0 && copy.to.group_stride == 0)) return;

  auto for_each_token = [&](const Heads& x, auto f) {
    const int64_t item = group * x.group_stride + first * x.token_stride + head * x.head_stride;
    const int64_t step = x.token_stride * item_bytes;
    char* at = static_cast<char*>(x.data) + item * item_bytes + offset;
#pragma unroll
    for (int i = 0; i < kTokens; ++i, at += step) {
      if (i < tokens) f(i, *reinterpret_cast<Unit*>(at));
    }
  };
  Unit values[kTokens] = {};
  if (offset < p.from_size * item_bytes) {
    for_each_token(copy.from, [&](int i, const Unit& x) { values[i] = x; });
  }
  for_each_token(copy.to, [&](int i, Unit& x) { x = values[i]; });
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
    int tokens = 0, heads = 0;
    for (const auto* copy = begin; copy < end; ++copy) {
      if (!has_units(copy->from) || !has_units(copy->to)) return false;
      tokens = std::max(tokens, copy->tokens), heads = std::max(heads, copy->heads);
    }
    const int64_t units = int64_t{heads} * p.to_size * item_bytes / sizeof(Unit);
    if (units > UINT32_MAX - kAcross) throw NoKernel("a token has over 2^32 units of heads");
    const int64_t token_blocks = CeilDiv(tokens, kRuns * kTokens),
                  unit_blocks = CeilDiv(units, kAcross);
    Launch(context, Kernel<Unit>,
           {token_blocks * unit_blocks * p.groups * p.count, kAcross * kRuns}, p,
           unsigned(token_blocks), unsigned(unit_blocks));
    return true;
  };
  launch(uint32_t{}) || launch(uint16_t{}) || launch(uint8_t{});
}

}  // namespace fb
