// The launch and the registry rows of attention's gradients on Hopper.
#include "kernels/attention_backward/hopper.cuh"
#include "kernels/common/clear.h"

namespace fb::attention_backward {
namespace {

template <int kColumns, Features kFeatures>
bool Accepts(const AttentionBackwardParams& b, const Gpu&) {
  const AttentionParams& p = b.forward;
  auto maps = [&](const auto&... arrays) { return (... && HasRaggedMap(arrays, p.groups)); };
  return p.head_size % 8 == 0 && p.head_size <= kColumns && p.features() <= kFeatures &&
         maps(p.query, p.key, p.value, p.out, b.d_out) && b.d_query.IsAligned() &&
         b.d_key.IsAligned() && b.d_value.IsAligned();
}

template <class Team>
void LaunchPass(const Pass& pass, RowValues offsets, RowValues deltas, Context& context) {
  const AttentionParams& p = pass.p;
  HopperArguments args{.pass = pass,
                       .offsets = offsets,
                       .deltas = deltas,
                       .max_items = int(p.MaxWorkItems(kTileRows))};
  auto map = [&](const Heads& x, int tokens, int heads) {
    return RaggedMap<false>::Make<typename Team::Tile>(x, p.groups, tokens, heads, p.head_size);
  };
  for (int i = 0; i < Team::kOwnTiles; ++i) {
    args.own[i] = map(i < 2 ? pass.own[i] : p.out, p.tokens, p.heads);
  }
  for (int i = 0; i < 2; ++i) args.streamed[i] = map(pass.streamed[i], p.key_tokens, p.key_heads);
  const int blocks = std::min(args.max_items, context.gpu().multiprocessors);
  if (kTeams * blocks < args.max_items && (p.NeedsBalancing() || pass.own_mask)) {
    ClearScratch(context);
  } else {
    args.pass.p.work_counter = nullptr;
  }
  Launch(context, HopperKernel<Team>,
         {blocks, kHopperThreads, kTeams * sizeof(typename Team::Storage)}, args);
}

template <int kColumns, Features kFeatures>
void LaunchPasses(const AttentionBackwardParams& b, Context& context) {
  const auto offsets = RowValues::Reserve(b.forward, context);
  const auto deltas = RowValues::Reserve(b.forward, context);
  if (context.planning()) return;
  auto launch = [&]<class T, bool kDrops>(T, std::bool_constant<kDrops>) {
    LaunchPass<Team<T, kColumns, kFeatures, kDrops, false>>(Pass::OfQueries(b), offsets, deltas,
                                                            context);
    if (const Pass keys = Pass::OfKeys(b); keys.IsWanted()) {
      LaunchPass<Team<T, kColumns, kFeatures, kDrops, true>>(keys, offsets, deltas, context);
    }
  };
  VisitHalf(b.dtype(), [&](auto t) {
    b.forward.dropout ? launch(t, std::true_type{}) : launch(t, std::false_type{});
  });
}

template <int kColumns, Features kFeatures>
Kernel<AttentionBackwardParams> Row(const char* name) {
  return {
      {name, kHalfDTypes, 90, 90}, LaunchPasses<kColumns, kFeatures>, Accepts<kColumns, kFeatures>};
}

}  // namespace
}  // namespace fb::attention_backward

fb::Table<fb::AttentionBackwardParams> fb::AttentionBackwardKernelsSm90() {
  using namespace attention_backward;
  return {
      Row<32, Features::kPlain>("attention_backward_sm90_narrow"),
      Row<64, Features::kPlain>("attention_backward_sm90"),
      Row<64, Features::kMasks>("attention_backward_sm90_masked"),
  };
}
