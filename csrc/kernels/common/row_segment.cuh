// How a row is spread over the threads of a warp or a block.
#pragma once

#include "kernels/common/numeric.cuh"

namespace fb {

template <int kThreadsPerRow, int kVectorSize, int kVectorsPerThread>
struct RowShape {
  static constexpr int kThreads = kThreadsPerRow, kSize = kVectorSize, kCount = kVectorsPerThread;
  static constexpr int kValues = kSize * kCount, kColumns = kThreads * kValues;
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
FB_DEVICE void Add(Segment<float, Shape>& z, const Segment<T, Shape>& term) {
  ForEachValue<Shape>([&](int i) { z.Set(i, z[i] + term[i]); });
}

// The columns of a segment that starts at `first`, in rows of `width`.
template <class Shape>
struct Columns {
  int first, width;

  FB_DEVICE int OfVector(int v) const {
    return first + (v * Shape::kThreads + threadIdx.x % Shape::kThreads) * Shape::kSize;
  }
  FB_DEVICE bool HasValue(int i) const { return OfVector(i / Shape::kSize) < width; }

  // Values past the width repeat the row's last, which is cheaper than a branch.
  template <class T>
  FB_DEVICE Segment<T, Shape> Load(const T* row) const {
    Segment<T, Shape> segment;
#pragma unroll
    for (int v = 0; v < Shape::kCount; ++v) {
      const int column = min(OfVector(v), width - Shape::kSize);
      segment.vectors[v] = *reinterpret_cast<const Vector<T, Shape::kSize>*>(row + column);
    }
    return segment;
  }

  FB_DEVICE void Store(const Segment<float, Shape>& z, const Array& array, int group,
                       int row) const {
    VisitFloat(array.dtype, [&]<class T>(T) {
      using V = Vector<T, Shape::kSize>;
      T* out = array.Group<T>(group) + int64_t{row} * width;
#pragma unroll
      for (int v = 0; v < Shape::kCount; ++v) {
        if (OfVector(v) < width)
          *reinterpret_cast<V*>(out + OfVector(v)) = V::From(z.vectors[v].items);
      }
    });
  }
};

}  // namespace fb
