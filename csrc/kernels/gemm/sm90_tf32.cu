// The Hopper GEMM in TF32, and its registry row.
//
// wgmma cannot transpose 32-bit operands, so a b of [k, n] is first transposed into scratch. On an
// H100 that takes a few percent of the time of 16,384 rows.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {
namespace {

// Float32 staging takes the shared memory of a fifth stage.
struct Shape : TileShape<128, 128, 4, 2> {
  static constexpr int kKBlockCycles = Square::kKBlockCycles,
                       kEpilogueCycles = Square::kEpilogueCycles;
};

constexpr int kSide = 64, kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    Transpose(NextKernel next, Matrix from, Array to, int k, int n) {
  __shared__ float tile[kSide][kSide + 1];
  const int across = CeilDiv(n, kSide), tiles = across * CeilDiv(k, kSide);
  const int group = blockIdx.x / tiles, first_k = blockIdx.x % tiles / across * kSide;
  const int first_n = blockIdx.x % across * kSide, x = threadIdx.x % kSide;
  next.Release();
#pragma unroll
  for (int step = 0; step < kSide; step += kThreads / kSide) {
    if (const int y = step + threadIdx.x / kSide; first_k + y < k && first_n + x < n) {
      tile[y][x] = from.Group<const float>(group)[(first_k + y) * from.stride + first_n + x];
    }
  }
  __syncthreads();
  WaitForPreviousKernel();
#pragma unroll
  for (int step = 0; step < kSide; step += kThreads / kSide) {
    if (const int y = step + threadIdx.x / kSide; first_n + y < n && first_k + x < k) {
      to.Group<float>(group)[int64_t{first_n + y} * k + first_k + x] = tile[x][y];
    }
  }
}

void LaunchTf32(const GemmParams& call, Context& context) {
  GemmParams p = call;
  if (!p.transpose_b) {
    const int64_t groups = p.b.group_stride ? p.groups : 1;
    Launch(context, Transpose, {groups * CeilDiv(p.k, kSide) * CeilDiv(p.n, kSide), kThreads}, p.b,
           p.transposed_b, p.k, p.n);
    p.b = {p.transposed_b, p.k}, p.transpose_b = true;
  }
  LaunchBlocks<Block<float, 4, Shape, false, true, Float32Stages>>(p, context);
}

}  // namespace

fb::Kernel<GemmParams> Tf32Row() {
  auto accepts = [](const GemmParams& p, const Gpu& gpu) {
    return p.tf32 && Accepts<Shape>(p, gpu);
  };
  auto prefers = [](const GemmParams& p, const Gpu&) { return p.m >= 512 && p.n >= 64; };
  return {{"gemm_sm90_tf32", {DType::kFloat32}, 90, 90}, LaunchTf32, accepts, prefers};
}

}  // namespace fb::hopper_gemm
