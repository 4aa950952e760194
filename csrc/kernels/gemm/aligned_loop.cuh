// The portable GEMM's main loop for operands of 8 or 16 bits whose rows are aligned 16-byte units.
//
// Swizzled k-blocks go through a multistage shared-memory pipeline. A warp loads the next
// step's fragments while it multiplies, so the one barrier per k-block comes a step early. It
// signals that the next stage has arrived, and that this one is free. Turing has no cp.async, so
// there a k-block waits in registers while the one before it is multiplied.
#pragma once

#include "kernels/device/strip_store.cuh"
#include "kernels/device/swizzled_tile.cuh"
#include "kernels/gemm/general_loop.cuh"

namespace fb::portable_gemm {

struct TileShape {
  int rows, columns, warp_rows, warp_columns, depth_bytes, stages, blocks_per_sm;
  // Relative times, fitted on an H100: a multiprocessor's for each tile, and what it loses if the
  // last ones leave room for another block.
  int tile_time, idle_time;
  int slices = 1;  // If more, warps split each k-block between them and add their sums at the end.
};

template <class AnyMma, class Arch, TileShape kShape>
struct AlignedLoop {
  using Mma = AnyMma;
  using T = typename Mma::T;
  static constexpr bool kAligned = true;
  static constexpr int kRows = kShape.rows, kColumns = kShape.columns, kSlices = kShape.slices;
  static constexpr int kWarpRows = kShape.warp_rows, kWarpColumns = kShape.warp_columns;
  static constexpr int kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kSliceWarps = kRows / kWarpRows * kWarpsAcross;
  static constexpr int kThreads = 32 * kSliceWarps * kSlices, kBlocksPerSm = kShape.blocks_per_sm;
  static constexpr int kDepth = kShape.depth_bytes / sizeof(T);
  static constexpr int kSteps = kDepth / kSlices / Mma::kDepth;
  static constexpr int kStageBytes = (kRows + kColumns) * kShape.depth_bytes;
  static constexpr int kStages = Arch::kAmpere ? kShape.stages : 2,
                       kSharedBytes = kStages * kStageBytes;
  using Sums = Accumulator<kWarpRows / 16, kWarpColumns, Sum<T>>;

  static constexpr int kSliceBytes = 32 * kSliceWarps * sizeof(Sums);
  static_assert(kSteps % 2 == 0, "fragments alternate between two sets of registers");
  // Results leave through the last stage, while the next tile loads into the others.
  static constexpr int kLastStage = kSharedBytes - kStageBytes;
  static_assert(kSliceWarps * kStagingBytes + (kSlices - 1) * kSliceBytes <= kStageBytes);
  // Eight warps fit on a multiprocessor of the smallest GPU, where each block costs 1 KB more.
  static_assert(256 / kThreads * (kSharedBytes + Arch::kAmpere * 1024) <=
                Arch::kSharedBytes + Arch::kAmpere * 1024);

  FB_DEVICE static int WarpInSlice() { return threadIdx.x / 32 % kSliceWarps; }
  FB_DEVICE static int Slice() { return kSlices == 1 ? 0 : threadIdx.x / 32 / kSliceWarps; }
  FB_DEVICE static int WarpRow() { return WarpInSlice() / kWarpsAcross * kWarpRows; }
  FB_DEVICE static int WarpColumn() { return WarpInSlice() % kWarpsAcross * kWarpColumns; }

  // A thread's part in moving a or b from global memory to the stages, and on to fragments.
  template <bool kIsB, bool kKMajor>
  class Operand {
    static constexpr int kExtent = kIsB ? kColumns : kRows;
    using Tile = std::conditional_t<kKMajor, SwizzledTile<sizeof(T), kExtent, kDepth>,
                                    SwizzledTile<sizeof(T), kDepth, kExtent>>;
    static constexpr int kUnit = 16 / sizeof(T), kAcross = Tile::kColumns / kUnit;
    static constexpr int kDown = kThreads / kAcross, kCopies = Tile::kRows / kDown;
    static_assert(kDown % 8 == 0 && kCopies > 0);

   public:
    static constexpr int kFragments = (kIsB ? kWarpColumns : kWarpRows) / 16;
    using Fragments = typename Mma::A[kFragments];

    FB_DEVICE explicit Operand(const Panel<T, kKMajor>& panel) : stride_(panel.stride) {
      const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kUnit;
      source_ = panel.data + row * panel.stride + column;
      room_ = panel.extent - (kKMajor ? row : column), own_k_ = kKMajor ? column : row;
      write_ = Tile::SwizzledOffset(row, column);
      const int2 place = Mma::template LanePlace<kIsB>(kKMajor);
      const int i = (kIsB ? WarpColumn() : WarpRow()) + place.x;
      const int k = Slice() * (kDepth / kSlices) + place.y;
      read_ = kKMajor ? Tile::SwizzledOffset(i, k) : Tile::SwizzledOffset(k, i);
    }

    FB_DEVICE static Tile& In(int stage) {
      return *reinterpret_cast<Tile*>(DynamicShared() + stage + kIsB * kRows * kShape.depth_bytes);
    }

    // Starts to copy the next k-block, if `depth` of K is left. Past that come zeros. What is past
    // the panel's extent stays as it was, since it affects no result that is stored.
    FB_DEVICE void Start(int stage, int depth) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const bool is_wanted = depth > 0 && (kKMajor ? i * kDown : 0) < room_;
        const bool is_present = (kKMajor ? 0 : i * kDown) < depth - own_k_;
        const auto* unit = reinterpret_cast<const uint4*>(i ? RowsDown(i * kDown) : source_);
        if constexpr (Arch::kAmpere) {
          CopyUnitIf(is_wanted, In(stage).UnitAfter(write_, i * kDown, 0), unit, is_present);
        } else {
          waiting_[i] = is_wanted && is_present ? *unit : uint4{};
        }
      }
      Advance(1);
    }

    FB_DEVICE void Advance(int k_blocks) {
      source_ = kKMajor ? source_ + k_blocks * kDepth : RowsDown(k_blocks * kDepth);
    }

    // Turing's second half of a copy.
    FB_DEVICE void Land(int stage) const {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) In(stage).UnitAfter(write_, i * kDown, 0) = waiting_[i];
    }

    FB_DEVICE void Load(Fragments& fragments, int stage, int step) const {
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        const int i = 16 * j, k = step * Mma::kDepth;
        const uint4& unit = In(stage).UnitAfter(read_, kKMajor ? i : k, kKMajor ? k : i);
        fragments[j] = Mma::template LoadUnits<kIsB>(&unit, kKMajor);
      }
    }

   private:
    // From C++, each offset would be hoisted out of the loop into two registers, and others spill.
    FB_DEVICE const T* RowsDown(int rows) const {
      const T* there;
      asm("mad.wide.s32 %0, %1, %2, %3;"
          : "=l"(there)
          : "r"(stride_), "r"(rows * int{sizeof(T)}), "l"(source_));
      return there;
    }

    const T* source_;
    int stride_, room_, own_k_, write_, read_;
    uint4 waiting_[kCopies];
  };

  // Starts to fill all stages but the last. A stage is named by its offset in bytes.
  template <bool kKMajorA, bool kKMajorB>
  FB_DEVICE static void Prime(const Panel<T, kKMajorA>& a_panel, const Panel<T, kKMajorB>& b_panel,
                              int depth) {
    Operand<false, kKMajorA> a(a_panel);
    Operand<true, kKMajorB> b(b_panel);
#pragma unroll 1
    for (int stage = 0; stage < kLastStage; stage += kStageBytes, depth -= kDepth) {
      a.Start(stage, depth), b.Start(stage, depth);
      CommitCopies<Arch>();
      if constexpr (!Arch::kAmpere) a.Land(stage), b.Land(stage);
    }
  }

  // As in GeneralLoop.
  template <bool kKMajorA, bool kKMajorB, class Visit>
  FB_DEVICE static void Multiply(const Panel<T, kKMajorA>& a_panel,
                                 const Panel<T, kKMajorB>& b_panel, int depth, Sums& sums,
                                 Visit visit) {
    Operand<false, kKMajorA> a(a_panel);
    Operand<true, kKMajorB> b(b_panel);
    a.Advance(kStages - 1), b.Advance(kStages - 1);
    int uncopied = depth - (kStages - 1) * kDepth;
    auto start = [&](int stage) {
      a.Start(stage, uncopied), b.Start(stage, uncopied);
      CommitCopies<Arch>();
      uncopied -= kDepth;
    };

    __syncthreads();  // The last tile's results have left shared memory.
    start(kLastStage);
    AwaitCopies<Arch, kStages - 1>();
    typename decltype(a)::Fragments rows[2];
    typename decltype(b)::Fragments columns[2];
    a.Load(rows[0], 0, 0), b.Load(columns[0], 0, 0);

#pragma unroll 1
    for (int k_block = 0, stage = 0; k_block * kDepth < depth; ++k_block) {
      visit(k_block,
            [&](int k, int column) { return b.In(stage).template At<Vector<T, 2>>(k, column); });
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int last_stage = stage, next_step = (step + 1) % kSteps;
        if (next_step == 0) {
          stage = stage + kStageBytes == kSharedBytes ? 0 : stage + kStageBytes;
          if constexpr (!Arch::kAmpere) a.Land(stage), b.Land(stage);
          AwaitCopies<Arch, kStages - 2>();
        }
        a.Load(rows[next_step % 2], stage, next_step);
        b.Load(columns[next_step % 2], stage, next_step);
        if (next_step == 0) start(last_stage);
#pragma unroll
        for (int j = 0; j < b.kFragments; ++j) {
#pragma unroll
          for (int i = 0; i < a.kFragments; ++i) {
            // Back and forth, so that each MMA shares an operand with the one before it.
            const int strip = j % 2 ? a.kFragments - 1 - i : i;
            Mma::Multiply(rows[step % 2][strip], columns[step % 2][j], sums.values[strip] + 8 * j);
          }
        }
      }
    }
    __syncthreads();
  }

  // Adds the slices' sums in a fixed order. Returns whether this warp holds the total.
  FB_DEVICE static bool Reduce(Sums& sums) {
    if constexpr (kSlices > 1) {
      auto of_slice = [&](int slice, int strip, int i) -> Sum<T>& {
        uint8_t* const start = DynamicShared() + kLastStage + kSliceWarps * kStagingBytes;
        const int value = (WarpInSlice() * (kWarpRows / 16) + strip) * Sums::kValues + i;
        return reinterpret_cast<Sum<T>*>(start + (slice - 1) * kSliceBytes)[32 * value + Lane()];
      };
      if (Slice() > 0) {
        sums.ForEach([&](auto x, int strip, int i) { of_slice(Slice(), strip, i) = x; });
      }
      __syncthreads();
      if (Slice() > 0) return false;
      for (int slice = 1; slice < kSlices; ++slice) {
        sums.ForEach([&](auto& x, int strip, int i) { x += of_slice(slice, strip, i); });
      }
    }
    return true;
  }

  FB_DEVICE static void* Staging() {
    return DynamicShared() + kLastStage + WarpInSlice() * kStagingBytes;
  }
};

}  // namespace fb::portable_gemm
