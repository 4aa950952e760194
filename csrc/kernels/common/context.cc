#include "kernels/common/context.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace fb {
namespace {

// 0 if there is no driver, as where a program is only exported.
int DriverVersion() {
  static const int version = [] {
    int found = 0;
    return cudaDriverGetVersion(&found) == cudaSuccess ? found : 0;
  }();
  return version;
}

std::string VersionName(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void Check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(status));
  }
}

Gpu Gpu::Current() {
  int ordinal;
  Check(cudaGetDevice(&ordinal), "cudaGetDevice");
  auto query = [&](cudaDeviceAttr attribute) {
    int value;
    Check(cudaDeviceGetAttribute(&value, attribute, ordinal), "cudaDeviceGetAttribute");
    return value;
  };
  return {10 * query(cudaDevAttrComputeCapabilityMajor) + query(cudaDevAttrComputeCapabilityMinor),
          query(cudaDevAttrMultiProcessorCount)};
}

void Gpu::RequireCode() const {
  const bool has_binary = std::ranges::any_of(
      std::array{FB_ARCHS}, [&](int built) { return built / 10 == sm / 10 && built <= sm; });
  if (!has_binary && (FB_PTX_ARCH == 0 || sm < FB_PTX_ARCH)) {
    throw NoKernel("this build has no code for sm_" + std::to_string(sm));
  }
  // Any driver of the same major version runs a binary, but one must know the PTX that it compiles.
  const int needed = has_binary ? CUDART_VERSION / 1000 * 1000 : CUDART_VERSION;
  if (const int driver = DriverVersion(); driver != 0 && driver < needed) {
    throw NoKernel("this build needs a driver for CUDA " + VersionName(needed) +
                   ", and the installed one is for " + VersionName(driver));
  }
}

Context::Context(Gpu gpu, std::vector<std::string> forced_kernels)
    : Context(gpu, std::move(forced_kernels), nullptr, PlaceholderPointer(),
              std::numeric_limits<int64_t>::max()) {
  planning_ = true;
}

Context::Context(Gpu gpu, std::vector<std::string> forced_kernels, cudaStream_t stream,
                 void* scratch, int64_t scratch_bytes)
    : gpu_(gpu),
      forced_kernels_(std::move(forced_kernels)),
      stream_(stream),
      scratch_(static_cast<char*>(scratch)),
      scratch_bytes_(scratch_bytes) {
  gpu.RequireCode();
}

void* Context::TemporaryScratch(int64_t bytes) {
  scratch_used_ = std::max(scratch_used_, scratch_top_ + CeilDiv(bytes, kAlignment) * kAlignment);
  if (scratch_used_ > scratch_bytes_) throw std::invalid_argument("the scratch is too small");
  return scratch_ + scratch_top_;
}

void* Context::Scratch(int64_t bytes) {
  void* start = TemporaryScratch(bytes);
  scratch_top_ += CeilDiv(bytes, kAlignment) * kAlignment;
  return start;
}

Context::ScratchScope::~ScratchScope() {
  context_.scratch_top_ = top_;
  if (static_cast<void*>(context_.uncleared_.data) >= context_.scratch_ + top_) {
    context_.uncleared_ = {};
  }
}

void* Context::ZeroedScratch(int64_t bytes) {
  auto* start = static_cast<uint4*>(Scratch(bytes));
  if (!uncleared_.data) uncleared_.data = start;
  uncleared_.size = start + CeilDiv(bytes, sizeof(uint4)) - uncleared_.data;
  return start;
}

Region Context::TakeUncleared() { return std::exchange(uncleared_, {}); }

bool Context::NextLaunchOverlaps() const {
  // Other GPUs may run code compiled for sm_80, which cannot wait for its predecessor.
  return launches_ > 0 && FB_HOPPER && gpu_.sm == 90;
}

}  // namespace fb
