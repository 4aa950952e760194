#include "ffi/call.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace fb {
namespace {

DType ParseDType(const std::string& of, std::string_view name) {
  const auto* known = std::ranges::find(kDTypeNames, name);
  if (known == std::end(kDTypeNames)) {
    throw NoKernel("no kernel takes " + of + " in " + std::string(name));
  }
  return DType(known - kDTypeNames);
}

}  // namespace

void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void Call::AddBuffer(std::string name, std::string_view dtype, Dimensions dimensions, void* data) {
  const DType known = ParseDType(name, dtype);
  Require(!dimensions.empty(), "a buffer has no group axis");
  if (std::ranges::max(dimensions) > kMaxExtent) {
    throw NoKernel(name + " has an axis longer than " + std::to_string(kMaxExtent));
  }
  buffers_[std::move(name)] = {known, std::move(dimensions), data};
}

void Call::RequireAllRead() const {
  auto check = [](const auto& entries) {
    for (const auto& [name, entry] : entries) {
      if (!entry.is_read) throw std::invalid_argument("the handler does not read " + name);
    }
  };
  check(buffers_), check(options_);
}

const std::string& Call::String(const std::string& name) const {
  const auto found = options_.find(name);
  if (found == options_.end()) throw std::invalid_argument(name + " is missing");
  found->second.is_read = true;
  return found->second.value;
}

DType Call::DTypeOption(const std::string& name) const { return ParseDType(name, String(name)); }

const Call::Buffer& Call::Find(const std::string& name) const {
  if (!Has(name)) throw std::invalid_argument(name + " is missing");
  return buffers_.at(name);
}

Dimensions Call::Shape(const std::string& name, size_t rank) const {
  const Dimensions& dimensions = Find(name).dimensions;
  if (dimensions.size() != rank + 1) throw std::invalid_argument(name + " has the wrong rank");
  return {dimensions.begin() + 1, dimensions.end()};
}

Array Call::Get(const std::string& name, const Dimensions& shape, DTypeSet dtypes) const {
  const Buffer& buffer = Find(name);
  const bool shared = buffer.dimensions[0] == 1;
  if (Shape(name, shape.size()) != shape || (!shared && buffer.dimensions[0] != groups())) {
    throw std::invalid_argument(name + " has the wrong shape");
  }
  if (!dtypes.contains(buffer.dtype)) throw std::invalid_argument(name + " has the wrong dtype");
  buffer.is_read = true;
  const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return {buffer.data, buffer.dtype, shared ? 0 : size};
}

}  // namespace fb
