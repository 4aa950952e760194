// The registry rows of the portable attention's gradient.
#include "kernels/attention_backward/portable.cuh"

namespace fb::attention_backward {
namespace {

using Arch = Generation<FB_SM>;

void LaunchGeneral(const AttentionBackwardParams& b, Context& context) {
  VisitMma<Arch>(b.dtype(), b.forward.tf32, [&]<class Mma>(Mma) {
    if constexpr (!Byte<typename Mma::T>) {
      VisitColumns(b.forward.head_size, [&]<int kColumns>() {
        using B = Block<Mma, Arch, kColumns, Coverage::kGeneral>;
        LaunchPasses<B, B>(b, context);
      });
    }
  });
}

template <Coverage kCoverage>
void LaunchAligned(const AttentionBackwardParams& b, Context& context) {
  VisitHalfMma<Arch>(b.dtype(), [&]<class Mma>(Mma) {
    VisitColumns(b.forward.head_size, [&]<int kColumns>() {
      LaunchPasses<Block<Mma, Arch, kColumns, kCoverage, false>,
                   Block<Mma, Arch, kColumns, kCoverage, true>>(b, context);
    });
  });
}

template <Coverage kCoverage>
fb::Kernel<AttentionBackwardParams> AlignedRow(const char* name) {
  auto accepts = [](const AttentionBackwardParams& b, const Gpu&) {
    const AttentionParams& p = b.forward;
    return Covers(kCoverage, p) && HasAlignedHeads(p, {p.query, p.key, p.value, p.out, b.d_out,
                                                       b.d_query, b.d_key, b.d_value});
  };
  return {{name, Arch::kHalves, FB_SM, kAnyLaterSm}, LaunchAligned<kCoverage>, accepts};
}

}  // namespace
}  // namespace fb::attention_backward

template <>
fb::Table<fb::AttentionBackwardParams> fb::GenerationRows<fb::AttentionBackwardParams, FB_SM>() {
  using namespace attention_backward;
  return {
      AlignedRow<Coverage::kPlain>(FB_ROW_NAME("attention_backward", "_aligned")),
      AlignedRow<Coverage::kMasked>(FB_ROW_NAME("attention_backward", "_aligned_masked")),
      {{FB_ROW_NAME("attention_backward", ""), Arch::kFloats, FB_SM, kAnyLaterSm}, LaunchGeneral}};
}
