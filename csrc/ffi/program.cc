#include "ffi/program.h"

#include <sstream>

#include "ffi/ops.h"

namespace fb {

Context RunProgram(std::string_view program, std::span<char* const> memory, Context::Mode mode,
                   Gpu gpu, cudaStream_t stream) {
  std::istringstream text{std::string(program)};
  auto read = [&]<class T>(T value) {
    Require(bool(text >> value), "the call's description is cut short");
    return value;
  };
  auto word = [&] { return read(std::string()); };
  auto number = [&] { return read(int64_t()); };
  auto read_address = [&](size_t index) {
    Require(memory.empty() || index < memory.size(), "a buffer is not among the call's");
    // XLA may give an empty buffer no address, which must not make it look absent.
    char* const start = memory.empty() ? nullptr : memory[index];
    return (start ? start : Context::PlaceholderPointer()) + number();
  };

  Require(word() == "zeroed", "the call comes from another version of jax_fused_bert");
  auto* const zeroed = reinterpret_cast<uint4*>(read_address(memory.size() - 1));
  Context context(mode, gpu, stream, {zeroed, number() / int64_t{sizeof(uint4)}});
  for (std::string keyword; text >> keyword;) {
    const Op* op = std::ranges::find(kOps, word(), &Op::name);
    Require(keyword == "step" && op != std::end(kOps), "the op is unknown");
    Call call;
    Forcing forcing;
    while ((keyword = word()) != "run") {
      std::string name = word();
      if (keyword == "force") {
        forcing.kernels.push_back(std::move(name));
      } else if (keyword == "gpu") {
        forcing.sm = std::stoi(name);
      } else if (keyword == "option") {
        call.AddOption(std::move(name), word());
      } else {
        const std::string dtype = word();
        char* const data = read_address(number());
        Dimensions dimensions;
        while (text.peek() == ' ') dimensions.push_back(number());
        call.AddBuffer(std::move(name), dtype, std::move(dimensions), data);
      }
    }
    char* const scratch = read_address(memory.size() - 1);
    context.BeginStep(std::move(forcing), scratch, number());
    op->run(call, context);
    if (context.planning()) call.RequireAllRead();
  }
  context.Finish();
  return context;
}

}  // namespace fb
