// The Hopper attention's tile shapes, the choice among them, and its launch.
#include <algorithm>

#include "kernels/attention/hopper.cuh"
#include "kernels/attention/padded_heads.h"

namespace fb::hopper_attention {
namespace {

template <int kColumnCount, Features kFeatureSet, bool kSlabs = false>
struct Traits {
  static constexpr bool kInterleaved = kSlabs;
  static constexpr int kColumns = kColumnCount;
  static constexpr Features kFeatures = kFeatureSet;
  static constexpr bool kDrops = kFeatureSet.Includes(kAllFeatures);
};

// On an H100, small independent blocks beat taller tiles on ragged batches: 72 us against 77 for
// lengths around 160, and 45 against 66 around 28.
struct Short : Traits<64, kNoFeatures> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 3;
};
struct Narrow : Traits<32, kNoFeatures> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 4, kBlocksPerSm = 4;
};
struct Tall : Traits<64, kNoFeatures> {
  static constexpr int kConsumers = 3, kKeys = 128, kStages = 4, kBlocksPerSm = 1;
};
// TMA is slow on rows narrower than the tile, so this shape reuses each K tile for more queries. On
// an H100, 45 us against 55 at head size 40, although a lack of registers serialises its wgmmas.
struct Medium : Traits<64, kNoFeatures> {
  static constexpr int kConsumers = 2, kKeys = 64, kStages = 3, kBlocksPerSm = 2;
};
struct Long : Traits<64, kNoFeatures> {
  static constexpr int kConsumers = 1, kKeys = 128, kStages = 2, kBlocksPerSm = 2;
};
struct Masked : Traits<64, kKeyMaskAndWindow> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 3;
};
struct Biased : Traits<64, kStagedBias> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 2, kBlocksPerSm = 3;
};
struct General : Traits<64, kAllFeatures> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 2;
};
struct Wide : Traits<128, kNoFeatures> {
  static constexpr int kConsumers = 2, kKeys = 128, kStages = 2, kBlocksPerSm = 1;
};
struct WideMasked : Traits<128, kKeyMaskAndWindow> {
  static constexpr int kConsumers = 2, kKeys = 128, kStages = 2, kBlocksPerSm = 1;
};
struct WideShort : Traits<128, kKeyMaskAndWindow> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 2, kBlocksPerSm = 2;
};
struct WideBiased : Traits<128, kStagedBias> {
  static constexpr int kConsumers = 2, kKeys = 64, kStages = 3, kBlocksPerSm = 1;
};
struct WideGeneral : Traits<128, kAllFeatures> {
  static constexpr int kConsumers = 2, kKeys = 64, kStages = 4, kBlocksPerSm = 1;
};

template <class Shape>
struct WithDropout : Shape {
  static constexpr bool kDrops = true;
  static constexpr int kBlocksPerSm = 3;
};

// In int8, tiles are half the size. On an H100 a fourth block gains 6% on ragged batches.
template <int kColumns, bool kInterleaved = false>
struct ShortInt8 : Traits<kColumns, kNoFeatures, kInterleaved> {
  static constexpr int kConsumers = 1, kKeys = 64, kStages = 3, kBlocksPerSm = 4;
};
// TMA is slow on rows of 32 bytes, so these shapes reuse each K tile for more queries.
struct MediumInterleaved : Traits<64, kNoFeatures, true> {
  static constexpr int kConsumers = 2, kKeys = 64, kStages = 6, kBlocksPerSm = 2;
};
struct TallInterleaved : Tall {
  static constexpr bool kInterleaved = true;
};

template <class Shape>
bool Accepts(const AttentionParams& p, const Gpu&) {
  auto covers = [&](const auto&... arrays) { return (... && HasRaggedMap(arrays, p.groups)); };
  const int out_bytes = SizeOf(p.out.dtype);
  if (p.dropout && !Shape::kDrops) return false;
  if (p.query.IsInterleaved() != Shape::kInterleaved) return false;
  if (Shape::kInterleaved && (p.head_size != Shape::kColumns || out_bytes != 1)) return false;
  const bool stores_halves = p.dtype() == DType::kInt8 ? out_bytes == 2 : p.out.dtype == p.dtype();
  if (out_bytes != 1 && !stores_halves) return false;
  return p.head_size % 8 == 0 && p.head_size <= Shape::kColumns && p.key_tokens > 0 &&
         Shape::kFeatures.Includes(p.features()) && covers(p.query, p.key, p.value, p.out);
}

// On an H100, 71 us against 79 at length 384, and 379 against 445 at 4,096. Without a hint, a
// ragged buffer is a padded batch's, whose sequences may be far shorter than it allows.
bool PrefersTall(const AttentionParams& p, const Gpu& gpu) {
  const int length = p.MeanLength(), padded = CeilDiv(length, 192) * 192;
  const bool fills_tiles = p.IsDense() && 256 < length && padded <= 1.06 * length;
  const bool is_long = length >= 1024 && (p.IsDense() || p.max_seqlen > 0);
  return (fills_tiles || is_long) && p.MaxWorkItems(192) >= 2 * gpu.multiprocessors;
}

bool PrefersLong(const AttentionParams& p, const Gpu&) {
  return (p.cu_seqlens ? p.MeanLength() : p.key_tokens) > 512;
}

bool PrefersTallInt8(const AttentionParams& p, const Gpu& gpu) {
  return PrefersTall(p, gpu) || PrefersLong(p, gpu);
}

bool PrefersMedium(const AttentionParams& p, const Gpu&) { return p.MeanLength() > 64; }

bool PrefersWideShort(const AttentionParams& p, const Gpu&) {
  return p.MeanLength() <= (p.IsDense() ? 64 : 256);
}

bool PrefersMediumForPartialRows(const AttentionParams& p, const Gpu& gpu) {
  return p.head_size < 64 && PrefersMedium(p, gpu);
}

template <class B>
void LaunchBlocks(const AttentionParams& p, Context& context) {
  static_assert((sizeof(typename B::Storage) + 1024) * B::Shape::kBlocksPerSm <= 228 << 10);
  if (context.planning()) return;
  typename B::Arguments args{.p = p, .max_items = int(p.MaxWorkItems(B::kRows))};
  auto map = [&]<class Tile>(const Heads& x, int tokens, int heads) {
    return decltype(args.out)::template Make<Tile>(x, p.groups, tokens, heads, p.head_size);
  };
  args.query = map.template operator()<typename B::QueryTile>(p.query, p.tokens, p.heads);
  args.key = map.template operator()<typename B::KeyTile>(p.key, p.key_tokens, p.key_heads);
  args.value = map.template operator()<typename B::KeyTile>(p.value, p.key_tokens, p.key_heads);
  VisitNumber(p.out.dtype, [&]<class Out>(Out) {
    args.out = map.template operator()<typename B::template Tile<Out, 16>>(p.out, p.tokens,
                                                                           p.copies * p.heads);
  });
  const int blocks =
      std::min(args.max_items, B::Shape::kBlocksPerSm * context.gpu().multiprocessors);
  ChooseScheduling(args.p, blocks < args.max_items, context);
  Launch(context, Kernel<B>, {blocks, B::kThreads, sizeof(typename B::Storage)}, args);
}

template <class Shape>
void LaunchShape(const AttentionParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) { LaunchBlocks<Block<T, Shape>>(p, context); });
}

template <class Shape>
fb::Kernel<AttentionParams> Row(const char* name,
                                bool (*prefers)(const AttentionParams&, const Gpu&) = nullptr) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<Shape>, Accepts<Shape>, prefers};
}

template <class Shape>
fb::Kernel<AttentionParams> Int8Row(const char* name,
                                    bool (*prefers)(const AttentionParams&, const Gpu&) = nullptr) {
  return {{name, kInt8DType, 90, 90}, LaunchBlocks<Block<int8_t, Shape>>, Accepts<Shape>, prefers};
}

}  // namespace
}  // namespace fb::hopper_attention

template <>
fb::Table<fb::AttentionParams> fb::GenerationRows<fb::AttentionParams, 90>() {
  using namespace hopper_attention;
  const Table<AttentionParams> rows = {
      Row<Narrow>("attention_sm90_narrow"),
      Row<Tall>("attention_sm90_tall", PrefersTall),
      Row<Long>("attention_sm90_long", PrefersLong),
      Row<Medium>("attention_sm90_medium", PrefersMediumForPartialRows),
      Row<Short>("attention_sm90_short"),
      Row<Masked>("attention_sm90_masked"),
      Row<WithDropout<Narrow>>("attention_sm90_narrow_dropout"),
      Row<WithDropout<Short>>("attention_sm90_short_dropout"),
      Row<WithDropout<Masked>>("attention_sm90_masked_dropout"),
      Row<Biased>("attention_sm90_biased"),
      Row<General>("attention_sm90_general"),
      Row<WideShort>("attention_sm90_wide_short", PrefersWideShort),
      Row<Wide>("attention_sm90_wide"),
      Row<WideMasked>("attention_sm90_wide_masked"),
      Row<WideBiased>("attention_sm90_wide_biased"),
      Row<WideGeneral>("attention_sm90_wide_general"),
      Int8Row<ShortInt8<32>>("attention_sm90_int8_narrow"),
      Int8Row<Tall>("attention_sm90_int8_tall", PrefersTallInt8),
      Int8Row<ShortInt8<64>>("attention_sm90_int8_short"),
      Int8Row<Masked>("attention_sm90_int8_masked"),
      Int8Row<Wide>("attention_sm90_int8_wide"),
      Int8Row<TallInterleaved>("attention_sm90_int8_interleaved_tall", PrefersTallInt8),
      Int8Row<MediumInterleaved>("attention_sm90_int8_interleaved_medium", PrefersMedium),
      Int8Row<ShortInt8<64, true>>("attention_sm90_int8_interleaved_short"),
  };
  return WithPaddedRow(rows, "attention_sm90_padded");
}
