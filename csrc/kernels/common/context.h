// The state of one custom call: its GPU and stream, its scratch memory and what it has launched.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/common/types.h"

namespace fb {

// No kernel covers a call, though the call is valid. Python then falls back to the reference.
struct NoKernel : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws if a CUDA call failed.
void Check(cudaError_t status, const char* what);

// Scratch is sized for this many, so that it suffices wherever an exported program runs.
inline constexpr int kMostMultiprocessors = 160;

struct Gpu {
  int sm;  // The compute capability, as in 90.
  int multiprocessors;

  static Gpu Current();
  // Throws NoKernel unless this build holds code that the GPU and its driver can run.
  void RequireCode() const;
};

// A range of scratch memory, in 16-byte units.
struct Region {
  uint4* data = nullptr;
  int64_t size = 0;
};

class Context {
 public:
  // Stands for every buffer while planning: aligned, and not absent.
  static void* PlaceholderPointer() { return reinterpret_cast<void*>(kAlignment); }

  // A context that only plans: it chooses kernels and measures scratch, and launches nothing.
  Context(Gpu gpu, std::vector<std::string> forced_kernels);
  Context(Gpu gpu, std::vector<std::string> forced_kernels, cudaStream_t stream, void* scratch,
          int64_t scratch_bytes);

  const Gpu& gpu() const { return gpu_; }
  cudaStream_t stream() const { return stream_; }
  bool planning() const { return planning_; }
  const std::vector<std::string>& forced_kernels() const { return forced_kernels_; }
  std::vector<std::string>& planned_kernels() { return planned_kernels_; }
  int64_t scratch_used() const { return scratch_used_; }

  void* Scratch(int64_t bytes);

  // `size` elements of scratch for each group.
  Array ScratchArray(int groups, int64_t size, DType dtype) {
    return {Scratch(groups * size * SizeOf(dtype)), dtype, size};
  }

  // Scratch that is taken within a scope is free again after it.
  class ScratchScope {
   public:
    explicit ScratchScope(Context& context) : context_(context), top_(context.scratch_top_) {}
    ScratchScope(const ScratchScope&) = delete;
    ~ScratchScope();

   private:
    Context& context_;
    const int64_t top_;
  };

  // Scratch that the next request may hand out again.
  void* TemporaryScratch(int64_t bytes);

  // Scratch that is zero once someone has cleared it. A kernel that needs it so calls ClearScratch
  // first; an earlier kernel can save that launch by clearing what TakeUncleared returns.
  void* ZeroedScratch(int64_t bytes);
  Region TakeUncleared();

  // Whether the next launch may start before the last one ends. The first of a call may not, so a
  // kernel can read the call's inputs before it waits for its predecessor.
  bool NextLaunchOverlaps() const;
  void CountLaunch() { ++launches_; }

 private:
  static constexpr int64_t kAlignment = 256;

  Gpu gpu_;
  std::vector<std::string> forced_kernels_, planned_kernels_;
  bool planning_ = false;
  cudaStream_t stream_ = nullptr;
  char* scratch_;
  int64_t scratch_bytes_, scratch_top_ = 0, scratch_used_ = 0;
  Region uncleared_;
  int launches_ = 0;
};

}  // namespace fb
