// The Hopper attention's tile shapes, the choice among them, and its launch.
#include <algorithm>

#include "kernels/attention/hopper.cuh"
#include "kernels/common/clear.h"
#include "kernels/common/tune.h"

namespace fb::hopper_attention {
namespace {

// Each shape serves heads padded to one of two sizes, or to one if they are the same.
struct Short {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 3;
  static constexpr int kMinColumns = 32, kMaxColumns = 64;
  static constexpr bool kPlain = true;
};
struct Long {
  static constexpr int kConsumers = 3, kKeys = 128, kStages = 4, kBlocksPerSm = 1;
  static constexpr int kMinColumns = 32, kMaxColumns = 64;
  static constexpr bool kPlain = true;
};
struct X1 {
  static constexpr int kConsumers = 1, kKeys = 128, kStages = 2, kBlocksPerSm = 2;
  static constexpr int kMinColumns = 64, kMaxColumns = 64;
  static constexpr bool kPlain = true;
};
struct X2 {
  static constexpr int kConsumers = 3, kKeys = 64, kStages = 6, kBlocksPerSm = 1;
  static constexpr int kMinColumns = 64, kMaxColumns = 64;
  static constexpr bool kPlain = true;
};
struct X3 {
  static constexpr int kConsumers = 2, kKeys = 128, kStages = 4, kBlocksPerSm = 1;
  static constexpr int kMinColumns = 64, kMaxColumns = 64;
  static constexpr bool kPlain = true;
};
struct Wide {
  static constexpr int kConsumers = 2, kKeys = 128, kStages = 2, kBlocksPerSm = 1;
  static constexpr int kMinColumns = 128, kMaxColumns = 128;
  static constexpr bool kPlain = true;
};
struct Masked {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 2;
  static constexpr int kMinColumns = 64, kMaxColumns = 64;
  static constexpr bool kPlain = false;
};
struct WideMasked {
  static constexpr int kConsumers = 2, kKeys = 64, kStages = 4, kBlocksPerSm = 1;
  static constexpr int kMinColumns = 128, kMaxColumns = 128;
  static constexpr bool kPlain = false;
};

template <class Shape>
bool Accepts(const AttentionParams& p) {
  return p.head_size % 8 == 0 && p.head_size <= Shape::kMaxColumns && p.key_tokens > 0 &&
         (p.IsPlain() || !Shape::kPlain) && p.query.IsAligned() && p.key.IsAligned() &&
         p.value.IsAligned() && p.out.IsAligned();
}

// Whether all sequences fill their buffer, as far as the host can tell.
bool IsDense(const AttentionParams& p) {
  if (p.cu_seqlens) return p.sequences == 1 || int64_t{p.sequences} * p.max_seqlen == p.tokens;
  return !p.query_length && !p.key_length;
}

bool PrefersLong(const AttentionParams& p, const Gpu& gpu) {
  const int length = p.cu_seqlens ? p.tokens / std::max(p.sequences, 1) : p.tokens;
  return length >= 320 && int64_t{p.groups} * p.heads * p.tokens >= 192 * gpu.multiprocessors;
}

template <class B>
void LaunchBlocks(const AttentionParams& p, Context& context) {
  auto map = [&]<class Map>(Map& to, const Heads& x, int tokens, int heads) {
    to = Map::Make(x, p.groups, tokens, heads, p.head_size);
  };
  typename B::Arguments args{.p = p, .max_items = int(p.MaxWorkItems(B::kRows))};
  map(args.query, p.query, p.tokens, p.heads);
  map(args.key, p.key, p.key_tokens, p.key_heads);
  map(args.value, p.value, p.key_tokens, p.key_heads);
  map(args.out, p.out, p.tokens, p.heads);
  const int blocks =
      std::min(args.max_items, B::Shape::kBlocksPerSm * context.gpu().multiprocessors);
  args.balances = blocks < args.max_items && Tune("FB_BALANCE", !(IsDense(p) && p.IsPlain()));
  if (args.balances) ClearScratch(context);
  Launch(context, Kernel<B>, {blocks, B::kThreads, sizeof(typename B::Storage)}, args);
}

template <class Shape>
void LaunchShape(const AttentionParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) {
    if (p.head_size <= Shape::kMinColumns) {
      LaunchBlocks<Block<T, Shape, Shape::kMinColumns>>(p, context);
    } else {
      LaunchBlocks<Block<T, Shape, Shape::kMaxColumns>>(p, context);
    }
  });
}

template <class Shape>
fb::Kernel<AttentionParams> Row(const char* name,
                                bool (*prefers)(const AttentionParams&, const Gpu&) = nullptr) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<Shape>, Accepts<Shape>, prefers};
}

}  // namespace
}  // namespace fb::hopper_attention

fb::Table<fb::AttentionParams> fb::AttentionKernelsSm90() {
  using namespace hopper_attention;
  return {Row<Long>("attention_sm90_long", PrefersLong), Row<Short>("attention_sm90_short"),
          Row<X1>("attention_sm90_x64x128"), Row<X2>("attention_sm90_x192x64"), Row<X3>("attention_sm90_x128x128"),
          Row<Masked>("attention_sm90_masked"), Row<Wide>("attention_sm90_wide"),
          Row<WideMasked>("attention_sm90_wide_masked")};
}
