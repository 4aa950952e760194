// How a row is spread over the threads of a warp or a block.
#pragma once

#include "kernels/device/quantize.cuh"

namespace fb {

// A row has kLaneCount lanes in each of kWarpCount warps. Their other lanes have the next rows.
template <int kLaneCount, int kWarpCount, int kVectorSize, int kVectorsPerThread>
struct RowShape {
  static constexpr int kLanes = kLaneCount, kWarps = kWarpCount, kThreads = kLanes * kWarps;
  static constexpr int kSize = kVectorSize, kCount = kVectorsPerThread;
  static constexpr int kValues = kSize * kCount, kColumns = kThreads * kValues;

  // This thread's place among those of its row, and that row's among those of its warp.
  FB_DEVICE static int Thread() {
    return threadIdx.x / 32 % kWarps * kLanes + threadIdx.x % kLanes;
  }
  FB_DEVICE static int RowInWarp() { return threadIdx.x % 32 / kLanes; }
  // The place of that warp's first row among those of the block.
  FB_DEVICE static int FirstRowOfWarp() { return threadIdx.x / 32 / kWarps * (32 / kLanes); }

  // Where a warp has several rows, those past the last repeat it, so that all lanes stay together.
  FB_DEVICE static int OwnRow(int warp_row, int rows) {
    return RowInWarp() ? min(warp_row + RowInWarp(), rows - 1) : warp_row;
  }
};

// One thread's share of Shape::kColumns consecutive columns.
template <class T, class Shape>
struct Segment {
  Vector<T, Shape::kSize> vectors[Shape::kCount];

  FB_DEVICE float operator[](int i) const { return vectors[i / Shape::kSize][i % Shape::kSize]; }
  FB_DEVICE void Set(int i, float x) { vectors[i / Shape::kSize].items[i % Shape::kSize] = x; }
};

template <class Shape, class F>
FB_DEVICE void ForEachValue(F f) {
#pragma unroll
  for (int i = 0; i < Shape::kValues; ++i) f(i);
}

template <class T, class Shape>
FB_DEVICE void Add(Segment<float, Shape>& z, const Segment<T, Shape>& term, float scale = 1) {
  ForEachValue<Shape>([&](int i) { z.Set(i, z[i] + scale * term[i]); });
}

// Prefetches a 16-byte aligned row into L2.
FB_DEVICE void PrefetchRow(const void* row, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes));
#endif
}

// The columns of a segment that starts at `first`, in rows of `width`.
template <class Shape>
struct Columns {
  int first, width;
  // If 8-bit arrays are interleaved, how many rows each slab of 32 columns has. Else 0.
  int slab_rows = 0;

  FB_DEVICE int OfVector(int v) const {
    return first + (v * Shape::kThreads + Shape::Thread()) * Shape::kSize;
  }
  FB_DEVICE bool HasValue(int i) const { return OfVector(i / Shape::kSize) < width; }

  // Values past the width are zero, or repeat others of the row.
  template <class T>
  FB_DEVICE Segment<T, Shape> Load(const T* array, int row = 0) const {
    Segment<T, Shape> segment = {};
    ForEachVector(array, row, [&](int v, const T* at) {
      segment.vectors[v] = *reinterpret_cast<const Vector<T, Shape::kSize>*>(at);
    });
    return segment;
  }

  template <class T>
  FB_DEVICE void Store(const Segment<float, Shape>& z, T* array, int row) const {
    using V = Vector<T, Shape::kSize>;
    ForEachVector(array, row, [&](int v, T* at) {
      const V vector = V::From(z.vectors[v].items);
      if (OfVector(v) < width) *reinterpret_cast<V*>(at) = vector;
    });
  }

  FB_DEVICE void Store(const Segment<float, Shape>& z, const Array& array, int group,
                       int row) const {
    VisitFloat(array.dtype, [&]<class T>(T) { Store(z, array.Group<T>(group), row); });
  }

  // Applies the Hadamard transform to the columns before `end`, and only its gain to the others.
  FB_DEVICE void ApplyHadamard(Segment<float, Shape>& z, int end) const {
#pragma unroll
    for (int v = 0; v < Shape::kCount; ++v) {
      Vector<float, Shape::kSize> mixed = z.vectors[v];
      if constexpr (Shape::kSize == 8) {
        float* const x = mixed.items;
#pragma unroll
        for (int step = 1; step < 8; step *= 2) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (i & step) continue;
            if (step > 1) {
              // Swaps this bit of the lane with that of the index, which also permutes the columns.
              const bool upper = Lane() & step;
              const float other = __shfl_xor_sync(kAllLanes, upper ? x[i] : x[i + step], step);
              x[i] = upper ? other : x[i], x[i + step] = upper ? x[i + step] : other;
            }
            Butterfly(x[i], x[i + step]);
          }
        }
#pragma unroll
        for (float& own : mixed.items)
          own = fmaf(Lane() % 2 ? -1 : 1, own, __shfl_xor_sync(kAllLanes, own, 1));
      }
#pragma unroll
      for (int i = 0; i < Shape::kSize; ++i) {
        float& x = z.vectors[v].items[i];
        x = OfVector(v) < end ? mixed.items[i] : kHadamardGain * x;
      }
    }
  }

 private:
  // Calls `f(v, address)` for each vector of the row. Vectors past the width are clamped to the
  // last, which is cheaper than a branch. Scalar accesses branch, as constant offsets save more.
  template <class T, class F>
  FB_DEVICE void ForEachVector(T* array, int row, F f) const {
    const unsigned row_stride = Byte<T> && slab_rows ? 32 : width;
    T* const start = array + uint64_t{row_stride} * unsigned(row);
#pragma unroll
    for (int v = 0; v < Shape::kCount; ++v) {
      if constexpr (Shape::kSize == 1 && !Byte<T>) {
        if (OfVector(v) < width) f(v, start + OfVector(0) + v * Shape::kThreads);
        continue;
      }
      const unsigned column = min(OfVector(v), width - Shape::kSize);
      // Each slab before this column's also holds all other rows.
      const unsigned other_rows = Byte<T> && slab_rows ? slab_rows - 1 : 0;
      f(v, start + (uint64_t{column & ~31u} * other_rows + column));
    }
  }
};

}  // namespace fb
