// The Hopper GEMM's epilogue, from a warp's sums to its results in global memory.
//
// Floats and plain 8-bit results are stored by TMA from staging strips in shared memory, which also
// receive c. Hadamard results are already in fragment order, and are stored from registers.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/hopper_operands.cuh"
#include "kernels/gemm/row_exchange.cuh"
#include "kernels/gemm/stages.cuh"

namespace fb::hopper_gemm {

// What a tile's epilogue reads, in shared memory. Only 8-bit operands (kScaled) have scales.
template <class Shape, bool kScaled>
struct EpilogueParams {
  static constexpr int kColumns = Shape::kColumns;
  Tile tile;
  float alpha, beta, out_scale;
  alignas(16) float bias[kColumns];
  float norm_gamma[kColumns], norm_beta[kColumns];
  float column_scales[kColumns], row_scales[Shape::kRows];

  // One warp calls this. Only the row scales can come from the previous kernel, so only they wait.
  FB_DEVICE void Write(const GemmParams& p, const Tile& of) {
    auto write = [](auto& to, float factor, auto load) {
      constexpr int kCount = sizeof(to) / sizeof(float) / 32;
      float values[kCount];
      load(values);
#pragma unroll
      for (int j = 0; j < kCount; ++j) to[32 * j + Lane()] = factor * values[j];
    };
    auto columns = [&](const Array& array) {
      return [&](auto& values) {
        LoadColumns(values, array, of.group, p.n,
                    [&](int j) { return of.column + 32 * j + Lane(); });
      };
    };
    auto scales = [&](const Scales& array, int first, int end) {
      return [&, first, end]<int kCount>(float (&values)[kCount]) {
#pragma unroll
        for (int j = 0; j < kCount; ++j)
          values[j] = array.At(of.group, min(first + 32 * j + Lane(), end - 1));
      };
    };
    write(bias, ArgumentScale(p.activation), columns(p.bias));
    if (p.norm_gamma)
      write(norm_gamma, 1, columns(p.norm_gamma)), write(norm_beta, 1, columns(p.norm_beta));
    const float product_scale = Alpha(p, of.group);
    if (Lane() == 0) {
      tile = of, alpha = product_scale, beta = Beta(p, of.group);
      if (kScaled) out_scale = p.quantized.scale.At(of.group);
    }
    if constexpr (kScaled) {
      write(column_scales, product_scale, scales(p.b_scales, of.column, p.n));
      WaitForPreviousKernel();
      if (p.a_scales) write(row_scales, 1, scales(p.a_scales, of.row, p.m));
    }
  }
};

// One warp's share of the epilogue of its block's i-th tile. c and out are of type T.
template <class T, class Shape, bool kScaled, class Stages>
struct Epilogue {
  using Strip = SwizzledTile<2, 16, Shape::kColumns>;
  using ByteStrip = SwizzledTile<1, 16, Shape::kColumns>;
  using Results = Accumulator<Shape::kStrips, Shape::kColumns>;
  using Parameters = EpilogueParams<Shape, kScaled>;

  static constexpr bool kUsesStaging = Stages::kScaling != Scaling::kHadamard ||
                                       Stages::Lists(Stage::kAdd) ||
                                       Stages::Lists(Stage::kStoreFloats);

  const Arguments& args;
  const Schedule<Shape>& schedule;
  const int i, warp;
  const GemmParams& p = args.p;

  FB_DEVICE bool Has(Stage stage) const { return Stages::Has(p, stage); }

  // Runs the stages. Returns whether the caller must still call StoreHadamard. `staged` signals
  // that the staging strips are free for this warp, and hold c if it is read.
  FB_DEVICE bool Finish(Results& acc, const Parameters& params, Strip* staging,
                        Barrier& staged) const {
    auto await_staging = [&] { staged.wait(i / Shape::kConsumerGroups % 2); };
    if (kScaled && Has(Stage::kScaleRows)) {
      acc.ScaleRows([&](int row) { return params.row_scales[RowInTile(row)]; });
    }
    ScaleColumnsAndAddBias(acc, params);
    if constexpr (Stages::Lists(Stage::kSaveDerivatives)) {
      StoreWithDerivatives(acc, params.tile, staging, await_staging);
      return false;
    }
    const bool ends_in_8_bits = kScaled && !Has(Stage::kStoreFloats) && !Has(Stage::kLayerNorm);
    acc.template Activate<true>(Stages::ActivationOf(p), ends_in_8_bits);
    if (const float beta = params.beta; (Has(Stage::kAdd) || Has(Stage::kMultiply)) && beta != 0) {
      await_staging();
      AddOrMultiply(acc, staging, beta);
    }
    if (Has(Stage::kLayerNorm)) LayerNorm(acc, params);
    if (!kScaled || Has(Stage::kStoreFloats)) {
      await_staging();
      Store<T, Strip>(acc, args.out, params.tile, staging);
    }
    return kScaled && Has(Stage::kQuantize) && Quantize(acc, params, staging, await_staging);
  }

  FB_DEVICE static void ScaleColumnsAndAddBias(Results& acc, const Parameters& params) {
    const float alpha = params.alpha;
    acc.Scale([&](int value) { return kScaled ? OfColumn(params.column_scales, value) : alpha; },
              [&](int value) { return OfColumn(params.bias, value); });
  }

  FB_DEVICE void AddOrMultiply(Results& acc, Strip* staging, float beta) const {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 16) {
        const Vector<T, 8> c = staging[strip].template LoadFragment<T>(column);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          float& x = acc.values[strip][column / 2 + j];
          x = Has(Stage::kMultiply) ? x * c[j] : x + beta * c[j];
        }
      }
    }
  }

  FB_DEVICE void LayerNorm(Results& acc, const Parameters& params) const {
    Exchange(params.tile).Normalize(acc, [&](float x, int value) {
      return fmaf(x, OfColumn(params.norm_gamma, value), OfColumn(params.norm_beta, value));
    });
  }

  template <class F>
  FB_DEVICE bool Quantize(Results& acc, const Parameters& params, Strip* staging,
                          F await_staging) const {
    const Scaling scaling = Stages::ScalingOf(p);
    if (scaling == Scaling::kHadamard) {
      acc.ApplyHadamard();
      Exchange(params.tile).PublishMagnitudes(acc);
      if (kUsesStaging) await_staging();  // Keeps the barrier's phases in tile order.
      return true;
    }
    float scales[Results::kRows] = {};
    if (scaling == Scaling::kByRow) {
      Exchange(params.tile).PublishMagnitudes(acc);
      FindScales(params.tile, scales);
      acc.ScaleRows([&](int row) { return InverseScale(p.quantized, scales[row]); });
    } else if (const float factor = InverseScale(p.quantized, params.out_scale);
               scaling == Scaling::kStaticInt8) {
      acc.ForEach([&](float& x, int, int) { x = ClampSymmetric<int8_t>(x * factor); });
    } else if (Stages::kFixed || factor != 1) {
      acc.ScaleRows([&](int) { return factor; });
    }
    await_staging();
    if (Has(Stage::kStoreFloats)) cute::tma_store_wait<0>();
    __syncwarp();
    VisitByte(
        scaling == Scaling::kStaticFloat8 ? DType::kFloat8 : p.quantized.dtype,
        [&]<class Out>(Out) { Store<Out, ByteStrip>(acc, args.quantized, params.tile, staging); });
    // Last, since the fence before a store would wait for these.
    if (scaling == Scaling::kByRow) StoreScales(params.tile, scales);
    return false;
  }

  // Saving derivatives reduces the backward GEMM's epilogue to one multiplication. On an H100,
  // computing them in that epilogue instead made BERT's GEMM take 184 us.
  template <class F>
  FB_DEVICE void StoreWithDerivatives(Results& acc, const Tile& tile, Strip* staging,
                                      F await_staging) const {
    constexpr int kLast = Shape::kStrips - 1;
    auto drain = [] { cute::tma_store_wait<0>(), __syncwarp(); };
    // Unrolled, this would take longer in instruction fetch than a few tiles take to compute.
#pragma unroll 1
    for (int strip = 0; strip <= kLast; ++strip) {
      // A result and its derivative share a register, which puts off the wait for staging.
      auto& packed = acc.values[0];
      VisitActivation(p.activation, [&]<Activation kActivation>() {
        using Fast = Activations<true>;
#pragma unroll
        for (int j = 0; j < Results::kValues; ++j) {
          const float x = acc.values[0][j];
          packed[j] = __uint_as_float(
              Pack<T>(Fast::Apply<kActivation>(x), Fast::Derivative<kActivation>(x)));
        }
        FenceOperands(packed);
      });
      auto store = [&](unsigned halves, Strip& to, const CUtensorMap& map) {
        auto pair = [&](int j) {
          return __byte_perm(__float_as_uint(packed[j]), __float_as_uint(packed[j + 1]), halves);
        };
#pragma unroll
        for (int j = 0; j < Results::kValues; j += 8) {
          to.StoreFragment(2 * j, {pair(j), pair(j + 2), pair(j + 4), pair(j + 6)});
        }
        IssueStore(to, strip, map, tile);
      };
      strip == 0 ? await_staging() : drain();
      store(0x7632, staging[0], args.derivatives);
      if (kLast == 0) drain();
      store(0x5410, staging[kLast], args.out);
#pragma unroll
      for (int j = 0; j < Results::kValues; ++j) acc.values[0][j] = acc.values[kLast][j];
    }
  }

  FB_DEVICE void StoreHadamard(Results& acc, const Tile& tile,
                               const float (&scales)[Results::kRows]) const {
    acc.ScaleRows([&](int row) { return InverseScale(p.quantized, scales[row]); });
#pragma unroll
    for (int r = 0; r < Results::kRows; ++r) {
      const int row = tile.row + RowInTile(r);
      int8_t* const to = p.quantized.Group<int8_t>(tile.group) + int64_t{row} * p.n + tile.column;
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 64) {
        uint32_t words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const float* c = acc.values[r / 2] + column / 2 + r % 2 * 2 + w % 2 * 16 + w / 2 * 4;
          words[w] = PackBytes<int8_t>(c[0], c[1], PackBytes<int8_t>(c[8], c[9]));
        }
        if (row < p.m && tile.column + column < p.n) {
          reinterpret_cast<uint4*>(to + column)[Lane() % 4] = {words[0], words[1], words[2],
                                                               words[3]};
        }
      }
    }
    StoreScales(tile, scales);
  }

  FB_DEVICE int RowInTile(int own_row) const {
    return Shape::StripStart(warp, own_row / 2) + StripRow(own_row % 2);
  }

  FB_DEVICE RowExchange<Shape> Exchange(const Tile& tile) const {
    const int row_of_slots =
        schedule.RowOfBlocks() * Shape::kConsumerGroups + i % Shape::kConsumerGroups;
    return {p, row_of_slots * schedule.column_tiles, tile.column / Shape::kColumns,
            i / Shape::kConsumerGroups, warp};
  }

  // Computes each row's scale, once every block of the row has published its maximum magnitude.
  FB_DEVICE void FindScales(const Tile& tile, float (&scales)[Results::kRows]) const {
    Exchange(tile).CollectMagnitudes(scales);
#pragma unroll
    for (float& x : scales) x = RowScale(p.quantized, x);
  }

  FB_DEVICE void StoreScales(const Tile& tile, const float (&scales)[Results::kRows]) const {
#pragma unroll
    for (int r = 0; r < Results::kRows; ++r) {
      const int row = tile.row + RowInTile(r);
      if (tile.column == 0 && Lane() % 4 == 0 && row < p.m) {
        p.quantized.row_scales.Group<float>(tile.group)[row] = scales[r];
      }
    }
  }

  template <class Out, class OutStrip>
  FB_DEVICE void Store(const Results& acc, const CUtensorMap& map, const Tile& tile,
                       Strip* staging) const {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
      auto& staged = reinterpret_cast<OutStrip&>(staging[strip]);
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 16) {
        staged.template StoreFragment<Out>(column, acc.values[strip] + column / 2);
      }
      IssueStore(staged, strip, map, tile);
    }
  }

  template <class OutStrip>
  FB_DEVICE void IssueStore(OutStrip& staged, int strip, const CUtensorMap& map,
                            const Tile& tile) const {
    cute::tma_store_fence();
    __syncwarp();
    if (Elect()) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += OutStrip::kChunkColumns) {
        cute::SM90_TMA_STORE_3D::copy(&map, staged.Box(0, column), tile.column + column,
                                      tile.row + Shape::StripStart(warp, strip), tile.group);
      }
      cute::tma_store_arrive();
    }
  }
};

}  // namespace fb::hopper_gemm
