// The tables' gradients, as the Sink of the kernel in row_norm_backward.cuh.
//
// Each lane handles one table, and finds the target row in its gradient. Atomics on one address
// serialise, so for the first few tables a warp accumulates in shared memory for as long as its
// tokens have the same id, and flushes when the id changes.
#pragma once

#include "kernels/embedding/combine.cuh"
#include "kernels/layer_norm/row_norm.cuh"

namespace fb {

// The derivative of a combined value with respect to that of one table.
inline __device__ __noinline__ float Derivative(const EmbeddingParams& p, int group, int row,
                                                int column, int table) {
  float derivative = NAN;
  VisitCombine(p.combine, [&]<class F>(F) {
    float own = 0, others = F::kIdentity;
    for (int i = 0; i < p.tables; ++i) {
      const EmbeddingParams::Lookup& lookup = p.lookups[i];
      const unsigned id = lookup.ids.Group<const int>(group)[row];
      if (id >= unsigned(lookup.height)) return;
      VisitFloat(lookup.table.dtype, [&]<class T>(T) {
        const float x = lookup.table.Group<const T>(group)[int64_t{id} * p.norm.width + column];
        i == table ? own = x : others = F::Join(others, x);
      });
    }
    derivative = F::Derivative(own, others);
  });
  return derivative;
}

template <class Shape, bool kResident>
class TableSums {
  using Floats = Segment<float, Shape>;
  static constexpr int kRun = RowNormStorage<Shape>::kRun;
  using Slot = Vector<float, kRun>[Shape::kValues / kRun][kRowNormThreads];
  static constexpr int kRoom = (kSm75SharedBytes - sizeof(RowNormStorage<Shape>)) / sizeof(Slot);
  static constexpr int kSlots = kResident ? std::min(kRoom, 3) : 0;
  static_assert(Shape::kLanes == 32);

 public:
  static constexpr int kSharedBytes = kSlots * sizeof(Slot);

  FB_DEVICE TableSums(const EmbeddingBackwardParams& p, int group, void* shared)
      : p_(p), group_(group), slots_(static_cast<Slot*>(shared)) {}

  // Starts the loads that Take needs for a row.
  FB_DEVICE void Prepare(int row) {
    target_row_ = -1;
    if (Lane() >= p_.forward.tables) return;
    const EmbeddingParams::Lookup& lookup = p_.forward.lookups[Lane()];
    const TableTarget& table = p_.targets[Lane()];
    const unsigned id = lookup.ids.Group<const int>(group_)[row];
    if (!table.sums || id >= unsigned(lookup.height)) return;
    const int replica =
        table.spreads ? (blockIdx.x * kRowNormWarps + threadIdx.x / 32) % kSpread : 0;
    const int64_t copy = (table.is_shared ? 0 : group_) * (table.spreads ? kSpread : 1) + replica;
    target_row_ = copy * lookup.height + id;
    use_ = table.uses ? table.uses[target_row_] : RowUse{};
  }

  FB_DEVICE void Consume(const Floats& d_z, const Columns<Shape>& columns, int row) {
    void* target = nullptr;
    const bool is_unique = target_row_ >= 0 && use_.count == 1;
    if (target_row_ >= 0) {
      const TableTarget& table = p_.targets[Lane()];
      const int64_t start = (use_.count > 1 ? use_.second : target_row_) * columns.width;
      target = is_unique
                   ? static_cast<void*>(static_cast<char*>(table.out) + start * SizeOf(table.dtype))
                   : table.sums + start;
    }
    const unsigned unique = __ballot_sync(kAllLanes, is_unique);
    ForEachTable(target, [&](int table, void* to) {
      Floats term = d_z;
      if (p_.forward.combine != Combine::kAdd) {
        ForEachValue<Shape>([&](int i) {
          const int column = columns.OfVector(i / Shape::kSize) + i % Shape::kSize;
          term.Set(i, term[i] * Derivative(p_.forward, group_, row, min(column, columns.width - 1),
                                           table));
        });
      }
      if (unique >> table & 1) return columns.Store(term, {to, p_.targets[table].dtype}, 0, 0);
      if (table < kSlots) {
        void* const slot_row = FromLane(slot_row_, table);
        if (Lane() == table) slot_row_ = to;
        const Floats buffered = Buffered(table);
        if (slot_row == to) Add(term, buffered);
        ForEachValue<Shape>([&](int i) { At(table, i) = term[i]; });
        if (!slot_row || slot_row == to) return;
        term = buffered, to = slot_row;
      }
      AddToGlobal(term, to, columns);
    });
  }

  FB_DEVICE void Finish(const Columns<Shape>& columns) {
    if constexpr (kSlots > 0) {
      ForEachTable(slot_row_,
                   [&](int table, void* to) { AddToGlobal(Buffered(table), to, columns); });
    }
  }

 private:
  FB_DEVICE static void* FromLane(void* pointer, int lane) {
    return reinterpret_cast<void*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
  }

  // Calls `f(table, pointer)` in the whole warp, for each lane that has a pointer.
  template <class F>
  FB_DEVICE static void ForEachTable(void* pointer, F f) {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, pointer != nullptr); lanes; lanes &= lanes - 1) {
      const int table = __ffs(lanes) - 1;
      f(table, FromLane(pointer, table));
    }
  }

  FB_DEVICE float& At(int table, int i) const {
    return slots_[table][i / kRun][threadIdx.x].items[i % kRun];
  }

  FB_DEVICE Floats Buffered(int table) const {
    Floats buffered;
    ForEachValue<Shape>([&](int i) { buffered.Set(i, At(table, i)); });
    return buffered;
  }

  // Adjacent lanes swap halves of their vectors, so that each pair's atomics fill a memory sector.
  FB_DEVICE static void AddToGlobal(const Floats& term, void* row, const Columns<Shape>& columns) {
    float* const sums = static_cast<float*>(row);
    __builtin_assume(__isGlobal(sums));
#pragma unroll
    for (int v = 0; v < Shape::kCount; ++v) {
      const int first = columns.OfVector(v);
      if constexpr (Shape::kSize == 1) {
        if (first < columns.width) AddAtomically(sums + first, term.vectors[v]);
      } else {
        const float* const x = term.vectors[v].items;
        const bool odd = Lane() % 2;
        Vector<float, 4> halves[2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float other = __shfl_xor_sync(kAllLanes, odd ? x[i] : x[i + 4], 1);
          halves[0].items[i] = odd ? other : x[i], halves[1].items[i] = odd ? x[i + 4] : other;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int column = first - 4 * odd + 8 * half;
          if (column < columns.width) AddAtomically(sums + column, halves[half]);
        }
      }
    }
  }

  const EmbeddingBackwardParams& p_;
  const int group_;
  Slot* const slots_;
  int64_t target_row_;
  RowUse use_ = {};
  void* slot_row_ = nullptr;  // The gradient row that this lane's slot is accumulating.
};

}  // namespace fb
