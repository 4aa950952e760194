// One op's buffers and options, as its handler sees them, whether XLA runs it or Python plans it.
//
// A buffer is [groups, ...], where groups is that of the result "out", or 1 if they share it.
// In a backward call "d_x" is the cotangent of x, and "saved_x" a result of the forward one.
// Bad shapes throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <charconv>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/runtime/context.h"

namespace fb {

using Dimensions = std::vector<int64_t>;

template <class T>
T ParseNumber(std::string_view name, std::string_view text) {
  T value{};
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
    throw std::invalid_argument(std::string(name) + " is not a number");
  }
  return value;
}

class Call {
 public:
  // `dtype` is NumPy's name for it.
  void AddBuffer(std::string name, std::string_view dtype, Dimensions dimensions, void* data);
  void AddOption(std::string name, std::string value) { options_[std::move(name)] = {value}; }

  // Throws if the handler passed over a buffer or an option, since the reference would not.
  void RequireAllRead() const;
  // For an option that cannot change what the kernels compute.
  void Ignore(const std::string& option) const { String(option); }

  bool Has(const std::string& name) const { return buffers_.contains(name); }
  int groups() const { return Find(OutName()).dimensions[0]; }
  // The buffer that has the shape of the first result.
  const char* OutName() const { return Has("d_out") ? "d_out" : "out"; }

  size_t Rank(const std::string& name) const { return Find(name).dimensions.size() - 1; }

  // The sizes of a buffer's axes after the groups, of which there must be `rank`.
  Dimensions Shape(const std::string& name, size_t rank) const;

  // A buffer, which must have this shape after the groups, and one of these dtypes.
  Array Get(const std::string& name, const Dimensions& shape, DTypeSet dtypes = kFloatDTypes) const;
  Array Optional(const std::string& name, const Dimensions& shape,
                 DTypeSet dtypes = kFloatDTypes) const {
    return Has(name) ? Get(name, shape, dtypes) : Array{};
  }

  // The optional gradient of a parameter.
  Array Gradient(const std::string& of, const Dimensions& shape) const {
    return Optional("d_" + of, shape);
  }

  DType DTypeOption(const std::string& name) const;
  int Int(const std::string& name) const { return ParseNumber<int64_t>(name, String(name)); }
  bool Flag(const std::string& name) const { return options_.contains(name) && Int(name); }
  double Double(const std::string& name) const { return ParseNumber<double>(name, String(name)); }
  float Float(const std::string& name) const { return Double(name); }
  const std::string& String(const std::string& name) const;

  // A string option as an enum, whose names are in its order.
  template <class Enum>
  Enum Choice(const std::string& name, std::initializer_list<std::string_view> names) const {
    const auto* found = std::ranges::find(names, String(name));
    if (found == names.end()) throw std::invalid_argument(name + " is unknown");
    return Enum(found - names.begin());
  }

 private:
  struct Buffer {
    DType dtype;
    Dimensions dimensions;
    void* data;
    mutable bool is_read = false;
  };
  struct Option {
    std::string value;
    mutable bool is_read = false;
  };

  const Buffer& Find(const std::string& name) const;

  std::map<std::string, Buffer> buffers_;
  std::map<std::string, Option> options_;
};

void Require(bool condition, const char* message);

}  // namespace fb
