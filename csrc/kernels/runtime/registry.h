// The kernel registry: for each op, an ordered table from which the handler picks a row.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "kernels/runtime/context.h"

namespace fb {

inline constexpr int kAnyLaterSm = 1 << 20;

struct KernelInfo {
  const char* name;
  DTypeSet dtypes;
  int min_sm, max_sm;
};

template <class Params>
struct Kernel : KernelInfo {
  void (*launch)(const Params&, Context&);
  // Whether it can run a call. Null: any call.
  bool (*accepts)(const Params&, const Gpu&) = nullptr;
  // Whether it should, rather than a later row. Null: always. Forcing ignores this.
  bool (*prefers)(const Params&, const Gpu&) = nullptr;
};

template <class Params>
using Table = std::vector<Kernel<Params>>;

template <class Params>
Table<Params> Concatenate(std::initializer_list<Table<Params>> parts) {
  Table<Params> table;
  for (const auto& part : parts) table.insert(table.end(), part.begin(), part.end());
  return table;
}

// An op's rows for one generation of GPUs. Its sm90.cu specialises this, and so does its
// portable.cu, which is compiled with FB_SM as 80 and as 75.
template <class Params, int kSm>
Table<Params> GenerationRows();

// Only the GEMM has rows for Ada, in its sm89.cu.
template <class Params>
inline constexpr bool kHasAdaRows = false;

// The table of such an op: the generations that this build has, from the newest.
template <class Params>
const Table<Params>& AllGenerations() {
  static const auto table = Concatenate<Params>({
#if FB_HOPPER
      GenerationRows<Params, 90>(),
#endif
#if FB_AMPERE
      [] {
        if constexpr (kHasAdaRows<Params>) return GenerationRows<Params, 89>();
        return Table<Params>{};
      }(),
      GenerationRows<Params, 80>(),
#endif
      GenerationRows<Params, 75>(),
  });
  return table;
}

template <class Params>
bool CanRun(const Kernel<Params>& row, const Params& params, const Gpu& gpu) {
  return row.dtypes.contains(params.dtype()) && row.min_sm <= gpu.sm && gpu.sm <= row.max_sm &&
         (!row.accepts || row.accepts(params, gpu));
}

// The forced row of a table, if any.
template <class Params>
const Kernel<Params>* Forced(const Table<Params>& table, const Context& context) {
  for (const auto& row : table) {
    if (std::ranges::count(context.forced_kernels(), row.name)) return &row;
  }
  return nullptr;
}

// The first row that suits a call, if any.
template <class Params>
const Kernel<Params>* Preferred(const Table<Params>& table, const Params& params, const Gpu& gpu) {
  for (const auto& row : table) {
    if (CanRun(row, params, gpu) && (!row.prefers || row.prefers(params, gpu))) return &row;
  }
  return nullptr;
}

// The forced row if the table has one, else the preferred one. Null if it cannot run.
template <class Params>
const Kernel<Params>* Find(const Table<Params>& table, const Params& params,
                           const Context& context) {
  const Gpu& gpu = context.gpu();
  if (const auto* row = Forced(table, context)) return CanRun(*row, params, gpu) ? row : nullptr;
  return Preferred(table, params, gpu);
}

// The same, or an error that says why there is none. A plan records the choice.
template <class Params>
const Kernel<Params>& Select(const Table<Params>& table, const Params& params, Context& context) {
  if (const auto* row = Find(table, params, context)) {
    if (context.planning()) context.planned_kernels().push_back(row->name);
    return *row;
  }
  const std::string where = std::string(kDTypeNames[static_cast<int>(params.dtype())]) + " on sm_" +
                            std::to_string(context.gpu().sm);
  if (const auto* row = Forced(table, context)) {
    throw std::invalid_argument(std::string("the forced kernel ") + row->name +
                                " cannot run this call in " + where);
  }
  throw NoKernel("no kernel covers this call in " + where);
}

template <class Params>
void Run(const Table<Params>& table, const Params& params, Context& context) {
  const Kernel<Params>& kernel = Select(table, params, context);
  if (!context.planning()) kernel.launch(params, context);
}

// For kernels whose launch takes scratch, and so has to be called while planning too.
template <class Params>
void RunWithScratch(const Table<Params>& table, const Params& params, Context& context) {
  const Context::ScratchScope scope(context);
  Select(table, params, context).launch(params, context);
}

}  // namespace fb
