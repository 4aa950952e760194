// Attention for every GPU, dtype, option and alignment, and any head size up to 128.
//
// A block of four warps takes 64 queries, 16 per warp, and heads are padded with zeros to 32, 64 or
// 128 columns. V loads during the QK product, and the next K during the PV product. Each of an
// iteration's two barriers signals that one buffer has arrived and that the other is free. In int8,
// a first pass over the keys finds each row's maximum.
#include <algorithm>

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/device/tile_copy.cuh"
#include "kernels/device/warp_mma.cuh"

namespace fb::portable_attention {

constexpr int kRows = 64, kThreads = 128;

template <class T, int kColumns>
struct Storage {
  static constexpr int kKeys = sizeof(T) <= 2 ? 64 : 32;
  // On Turing, float32 tiles of 128 columns fit only if K and V share one buffer.
  static constexpr bool kSharesBuffer = sizeof(T) * kColumns > 256;

  alignas(16) T query[kRows * Pitch<T>(kColumns)];
  T key_value[kSharesBuffer ? 1 : 2][kKeys * Pitch<T>(kColumns)];
};

// Stores the strip at `row`. With kEvenFirst (int8), each 16 columns have the even ones first.
template <bool kEvenFirst, int N>
FB_DEVICE void Store(const float (&out)[N], const AttentionParams& p, const WorkItem& item, int row,
                     int head) {
  VisitNumber<PortableFloat8>(p.out.dtype, [&]<class Out>(Out) {
    Out* const tile = p.out.At<Out>(item.group, item.origin + item.first, head);
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int own = row + StripRow(RowHalf(i)), even = (i & ~4) + i / 4 % 2;
      const int column = kEvenFirst ? i / 8 * 16 + Lane() % 4 * 4 + i / 4 % 2 * 2 : StripColumn(i);
      const float pair[2] = {out[kEvenFirst ? even : i], out[kEvenFirst ? even + 4 : i + 1]};
      if (own < item.rows) {
        StorePair(tile + own * p.out.token_stride + i / 16 * p.out.slab_stride + column % 32, pair,
                  p.head_size - column);
      }
    }
  });
}

template <class Mma, class Arch, int kColumns>
__global__ void __launch_bounds__(kThreads)
    Kernel(NextKernel next, const __grid_constant__ AttentionParams p, int max_items) {
  using T = typename Mma::T;
  using Shared = Storage<T, kColumns>;
  constexpr int kKeys = Shared::kKeys, kPitch = Pitch<T>(kColumns);
  static_assert(sizeof(Shared) <= Arch::kSharedBytes);
  extern __shared__ uint4 portable_shared[];
  Shared& shared = *reinterpret_cast<Shared*>(portable_shared);
  T* const key_tile = shared.key_value[0];
  T* const value_tile = shared.key_value[Shared::kSharesBuffer ? 0 : 1];
  const int row = 16 * Warp();

  WorkFinder<kRows> finder(p, max_items);
  GroupScales<T> scales;
  next.Release();
  WaitForPreviousKernel();
  for (int index = blockIdx.x;; index += gridDim.x) {
    const WorkItem item = finder.Find(index);
    if (item.rows == 0) return;
    scales.Update(p, item.group);
    const Masking<kKeys, kAllFeatures> masking(p, item, scales.scores);
    const int token = item.origin + item.first, key_head = item.head / (p.heads / p.key_heads);
    auto copy_keys = [&](T* tile, const Heads& from, int key) {
      const uint64_t present = masking.KeyBits(key) | uint64_t{masking.KeyBits(key + 32)} << 32;
      CopyTile<Arch, kThreads, kKeys, kColumns>(
          tile, from.At<const T>(item.group, item.origin + key, key_head), from.token_stride,
          p.head_size, [&](int i) { return present >> i & 1; }, Byte<T> ? from.slab_stride : 32);
      CommitCopies<Arch>();
    };

    auto score = [&](float (&scores)[kKeys / 2], int key) {
      Sum<T> products[kKeys / 2] = {};
      MultiplyRows<Mma, kColumns>(shared.query, row, key_tile, kPitch, products);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = ToFloat(products[i]);
      masking.Apply(scores, item.first + row, key);
    };

    Softmax<T> softmax(masking.Log2Scale(), item.keys);
    Sum<T> sums[kColumns / 2] = {};
    float scores[kKeys / 2];
    int key = masking.First();
    if (key < masking.End()) {
      __syncthreads();  // The last item's tiles are free.
      CopyTile<Arch, kThreads, kRows, kColumns>(
          shared.query, p.query.At<const T>(item.group, token, item.head), p.query.token_stride,
          p.head_size, [&](int i) { return i < item.queries; }, Byte<T> ? p.query.slab_stride : 32);
      for (int each = key; Byte<T> && each < masking.End(); each = masking.Next(each)) {
        copy_keys(key_tile, p.key, each);
        AwaitCopies<Arch, 0>();
        if (row < item.queries) score(scores, each), softmax.UpdateMax(scores);
        __syncthreads();
      }
      if (Byte<T>) softmax.template ReduceMax<float>();
      copy_keys(key_tile, p.key, key);
    }
    while (key < masking.End()) {
      const int next = masking.Next(key);
      AwaitCopies<Arch, 0>();
      if (!Shared::kSharesBuffer) copy_keys(value_tile, p.value, key);
      if (row < item.queries) {
        score(scores, key);
        softmax.Exponentiate(scores);
        if (!Byte<T> && p.dropout) ScoreDropout(p, item).Apply(scores, item.first + row, key);
        softmax.Rescale(sums);
      }

      if (Shared::kSharesBuffer) __syncthreads(), copy_keys(value_tile, p.value, key);
      AwaitCopies<Arch, 0>();
      if (!Shared::kSharesBuffer && next < masking.End()) copy_keys(key_tile, p.key, next);
      if (row < item.queries) {
#pragma unroll
        for (int k = 0; k < kKeys; k += Mma::kDepth) {
          const auto a = Mma::FromAccumulator(scores + k / 2);
          if constexpr (Byte<T>) softmax.AddToRowSum(a.r);
#pragma unroll
          for (int n = 0; n < kColumns; n += 16) {
            const auto b = Mma::LoadB({value_tile, kPitch, false}, n, k);
            if constexpr (Byte<T>) {
              Mma::template Multiply<true>(a, b, sums + n / 2);
            } else {
              Mma::Multiply(a, b, sums + n / 2);
            }
          }
        }
      }
      if (Shared::kSharesBuffer && next < masking.End()) {
        __syncthreads(), copy_keys(key_tile, p.key, next);
      }
      key = next;
    }

    float out[kColumns / 2];
    softmax.Finish(sums, out, scales.out, p, item, row);
#pragma unroll 1
    for (int copy = 0; copy < p.copies; ++copy)
      Store<Byte<T>>(out, p, item, row, copy * p.heads + item.head);
  }
}

template <class Arch>
void Launch(const AttentionParams& p, Context& context) {
  // Launch several waves of blocks, so that the hardware scheduler balances ragged lengths.
  const int max_items = p.MaxWorkItems(kRows);
  const int blocks = std::min(max_items, 32 * context.gpu().multiprocessors);
  VisitMma<Arch>(p.dtype(), p.tf32, [&]<class Mma>(Mma) {
    auto launch = [&]<int kColumns>() {
      if constexpr (!std::is_same_v<Mma, Float8Mma<Arch>>) {
        fb::Launch(context, Kernel<Mma, Arch, kColumns>,
                   {blocks, kThreads, sizeof(Storage<typename Mma::T, kColumns>)}, p, max_items);
      }
    };
    if (p.head_size <= 32) return launch.template operator()<32>();
    if (p.head_size <= 64) return launch.template operator()<64>();
    launch.template operator()<128>();
  });
}

}  // namespace fb::portable_attention

template <>
fb::Table<fb::AttentionParams> fb::GenerationRows<fb::AttentionParams, FB_SM>() {
  using Arch = Generation<FB_SM>;
  const char* name = Arch::kAmpere ? "attention_sm80" : "attention_sm75";
  return {
      {{name, Arch::kFloats | kInt8DType, FB_SM, kAnyLaterSm}, portable_attention::Launch<Arch>}};
}
