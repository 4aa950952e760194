// The row norm's registry rows: which shape of its kernel takes a call, and with how many blocks.
//
// Params also has `dtype()`, `InputsAreAligned()` and kDTypes. A Source<T, Shape> reads type T.
#pragma once

#include <algorithm>

#include "kernels/layer_norm/row_norm.cuh"
#include "kernels/runtime/registry.h"

namespace fb {

template <class Params, template <class, class> class Source>
class RowNormTable {
  using enum RowMode;

 public:
  // The registry rows of an op: a warp for each row, a block for each row, and any alignment.
  static Table<Params> Make(const char* warp, const char* block, const char* scalar) {
    constexpr DTypeSet kDTypes = Params::kDTypes;
    return {{{warp, kDTypes, 75, kAnyLaterSm}, LaunchWarps, FitsWarp},
            {{block, kDTypes, 75, kAnyLaterSm}, LaunchBlocks<8, 4>, Vectorizes},
            {{scalar, kDTypes, 75, kAnyLaterSm}, LaunchBlocks<1, 8>, NeedsNoHadamard}};
  }

  // For interleaved 8-bit arrays: with several rows per warp, accesses cover whole cache lines of a
  // slab. On an H100 that is a quarter faster on many rows, and a quarter slower on few.
  static Kernel<Params> Interleaved(const char* name) {
    auto launch = [](const Params& p, Context& context) {
      if (p.norm.width > 768)
        return LaunchShape<int8_t, RowShape<8, 4, 16, 2>, true, kEightBits>(p, context);
      LaunchShape<int8_t, RowShape<4, 4, 16, 3>, true, kEightBits>(p, context);
    };
    return {{name, kByteDTypes, 75, kAnyLaterSm},
            launch,
            [](const Params& p, const Gpu& gpu) { return p.norm.interleaved && FitsWarp(p, gpu); },
            [](const Params& p, const Gpu&) { return p.norm.rows >= 4096; }};
  }

  // For many float rows that cannot be vectorised. A warp per row keeps more loads in flight.
  static Kernel<Params> ScalarWarps(const char* name) {
    auto launch = [](const Params& p, Context& context) {
      Visit(p, [&]<class T, RowMode kMode>(T, Mode<kMode>) {
        if constexpr (!Byte<T> && kMode != kGeneral)
          LaunchShape<T, ScalarWarp, true, kMode>(p, context);
      });
    };
    auto accepts = [](const Params& p, const Gpu& gpu) {
      return p.norm.width <= ScalarWarp::kColumns && !p.IsGeneral() && NeedsNoHadamard(p, gpu);
    };
    auto prefers = [](const Params& p, const Gpu& gpu) {
      return !Vectorizes(p, gpu) && int64_t{p.norm.groups} * p.norm.rows >= 4096;
    };
    return {{name, kFloatDTypes, 75, kAnyLaterSm}, launch, accepts, prefers};
  }

 private:
  using ScalarWarp = RowShape<32, 1, 1, 32>;

  static bool Vectorizes(const Params& p, const Gpu&) {
    return p.norm.HasVectors() && p.InputsAreAligned();
  }

  static bool NeedsNoHadamard(const Params& p, const Gpu&) {
    return p.norm.quantized.HadamardColumns(p.norm.width) == 0;
  }

  static bool FitsWarp(const Params& p, const Gpu& gpu) {
    return p.norm.width <= 1024 && Vectorizes(p, gpu);
  }

  template <RowMode kMode>
  using Mode = std::integral_constant<RowMode, kMode>;

  // Calls `f(T{}, mode)`. int8 stands for both 8-bit types.
  template <class F>
  static void Visit(const Params& p, F f) {
    if constexpr (Params::kDTypes.contains(DType::kInt8)) {
      if (SizeOf(p.dtype()) == 1) return f(int8_t{}, Mode<kEightBits>{});
    }
    VisitFloat(p.dtype(), [&](auto t) {
      if (p.norm.quantized) return f(t, Mode<kEightBits>{});
      p.IsGeneral() ? f(t, Mode<kGeneral>{}) : f(t, Mode<kPlain>{});
    });
  }

  static void LaunchWarps(const Params& p, Context& context) {
    Visit(p, [&]<class T, RowMode kMode>(T, Mode<kMode>) {
      auto launch = [&]<class Shape>(Shape) { LaunchShape<T, Shape, true, kMode>(p, context); };
      const int width = p.norm.width;
      if constexpr (!Byte<T> && Params::kSharesWarps) {
        if (width <= 128) return launch(RowShape<8, 1, 8, 2>{});
      }
      if constexpr (kMode == kPlain) {
        if (width <= 256) return launch(RowShape<32, 1, 8, 1>{});
      }
      if (width <= 512) return launch(RowShape<32, 1, 8, 2>{});
      if (width <= 768) return launch(RowShape<32, 1, 8, 3>{});
      launch(RowShape<32, 1, 8, 4>{});
    });
  }

  template <int kSize, int kCount>
  static void LaunchBlocks(const Params& p, Context& context) {
    using Shape = RowShape<32, kRowNormWarps, kSize, kCount>;
    using Narrow = RowShape<32, kRowNormWarps, kSize, kCount / 2>;
    const int width = p.norm.width;
    Visit(p, [&]<class T, RowMode kMode>(T, Mode<kMode>) {
      if constexpr (kMode == kPlain) {
        if (width <= Narrow::kColumns) return LaunchShape<T, Narrow, true, kMode>(p, context);
      }
      if (width <= Shape::kColumns) return LaunchShape<T, Shape, true, kMode>(p, context);
      LaunchShape<T, std::conditional_t<kMode == kPlain, Shape, Narrow>, false, kMode>(p, context);
    });
  }

  struct Occupancy {
    int blocks;  // Blocks per SM, passed to __launch_bounds__.
    bool is_persistent = false;
  };

  // Blocks are persistent where it takes many rows to amortise loading the parameters. On an H100,
  // 111 us against 116 in 8 bits at 131,072 x 768, and 32 against 36 in 16 bits at 5,000 x 4,096.
  template <class T, class Shape, bool kResident, RowMode kMode>
  static constexpr Occupancy OccupancyOf() {
    constexpr int kValues = Shape::kValues;
    if (Byte<T> && kValues <= 24) return {5, true};
    if (Byte<T>) return {Shape::kThreads == 32 ? 4 : 3, true};
    if (std::is_same_v<Shape, ScalarWarp>) return {3, true};
    if (Shape::kWarps > 1 && kResident && kMode != kGeneral) {
      if (kValues == 16) return {4, true};
      if (kValues > 16) return {sizeof(T) == 2 ? 3 : 2, true};
    }
    if (sizeof(T) == 2 && kValues == 24) return {kMode == kPlain ? 6 : 5};
    return {1};
  }

  // How many iterations a block runs on a large input, to amortise loading its parameters.
  template <class Shape>
  static int IterationsOf(int rows, int multiprocessors) {
    // Parameters cost more to load without vectors.
    if (Shape::kSize == 1 && rows >= 64 * multiprocessors) return 8;
    if (Shape::kWarps > 1 || (Shape::kThreads == 32 && Shape::kValues <= 16)) return 4;
    // More lengthen the last wave. On an H100, 27.3 us at 16,384 x 768, against 28.0 with four.
    return 2;
  }

  template <class T, class Shape, bool kResident, RowMode kMode>
  static void LaunchShape(const Params& p, Context& context) {
    constexpr Occupancy kOccupancy = OccupancyOf<T, Shape, kResident, kMode>();
    constexpr int kMinBlocks = kOccupancy.blocks;
    int group_blocks = CeilDiv(p.norm.rows, kRowNormThreads / Shape::kThreads);
    const int sms = context.gpu().multiprocessors;
    if (kOccupancy.is_persistent) {
      group_blocks = std::min(group_blocks, CeilDiv(kMinBlocks * sms, p.norm.groups));
    } else if (int64_t{p.norm.groups} * group_blocks > 8 * sms) {
      group_blocks = CeilDiv(group_blocks, IterationsOf<Shape>(p.norm.rows, sms));
    }
    Launch(context, RowNormKernel<Params, Source<T, Shape>, Shape, kResident, kMode, kMinBlocks>,
           {int64_t{p.norm.groups} * group_blocks, kRowNormThreads, sizeof(RowNormStorage<Shape>)},
           p, group_blocks);
  }
};

}  // namespace fb
