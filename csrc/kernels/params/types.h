// The basic types of every Params struct, for host and device code alike.
#pragma once

#include <cstdint>
#include <initializer_list>

#ifdef __CUDACC__
#define FB_HOST_DEVICE __host__ __device__ __forceinline__
#define FB_DEVICE __device__ __forceinline__
#else
#define FB_HOST_DEVICE inline
#endif

namespace fb {

// In order of size.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kFloat8,
  kFloat16,
  kBFloat16,
  kFloat32,
  kInt32,
  kUInt32
};

// NumPy's names, in the order of the enum.
inline constexpr const char* kDTypeNames[] = {"bool",     "int8",    "float8_e4m3fn", "float16",
                                              "bfloat16", "float32", "int32",         "uint32"};

FB_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  return dtype <= DType::kFloat8 ? 1 : dtype <= DType::kBFloat16 ? 2 : 4;
}

// A set of an enum's values. It can be a template's argument.
template <class Enum>
struct EnumSet {
  unsigned bits = 0;

  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> values) {
    for (Enum value : values) Insert(value);
  }
  constexpr void Insert(Enum value, bool condition = true) { bits |= condition << int(value); }
  FB_HOST_DEVICE constexpr bool contains(Enum value) const { return bits >> int(value) & 1; }
  constexpr bool Includes(EnumSet other) const { return (other.bits & ~bits) == 0; }
  constexpr EnumSet operator|(EnumSet other) const {
    other.bits |= bits;
    return other;
  }
};

using DTypeSet = EnumSet<DType>;

inline constexpr DTypeSet kInt8DType{DType::kInt8};
inline constexpr DTypeSet kByteDTypes{DType::kInt8, DType::kFloat8};
inline constexpr DTypeSet kHalfDTypes{DType::kFloat16, DType::kBFloat16};
inline constexpr DTypeSet kFloatDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32};
inline constexpr DTypeSet kTuringDTypes{DType::kFloat16, DType::kFloat32};

// The largest size of any axis. Positions, and sums of two of them, then fit in an int.
inline constexpr int kMaxExtent = (1 << 30) - 1024;

template <class A, class B>
FB_HOST_DEVICE constexpr A CeilDiv(A a, B b) {
  return (a + b - 1) / b;
}

// An array in device memory with one part for each group of a call. Groups come from vmap and from
// batch axes; a stride of 0 shares the array among them. Strides count elements throughout.
struct Array {
  void* data = nullptr;  // Null if the operand is absent.
  DType dtype = DType::kFloat32;
  int64_t group_stride = 0;

  FB_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  FB_HOST_DEVICE T* Group(int group) const {
    return static_cast<T*>(data) + group * group_stride;
  }

  Array Offset(int64_t elements) const {
    return {static_cast<char*>(data) + elements * SizeOf(dtype), dtype, group_stride};
  }

  // Whether each group, and each multiple of `stride` within it, is aligned to `bytes`.
  bool IsAligned(int64_t stride = 0, int bytes = 16) const {
    const int64_t steps = (group_stride | stride) * SizeOf(dtype);
    return (reinterpret_cast<uintptr_t>(data) | steps) % bytes == 0;
  }
};

}  // namespace fb
