"""A plain Triton product that is held to `mma.sync`, the instruction of our portable GEMM."""

import os

import triton
import triton.language as tl
from torch import Tensor

os.environ["DISABLE_MMA_V3"] = "1"  # Triton reads it when it compiles, and then avoids wgmma.

# The fastest of four tilings at BERT-base's widths on an H100.
_TILE, _DEPTH, _WARPS, _STAGES = 128, 64, 4, 3


@triton.jit
def _kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        left = tl.load(x + rows * K + steps[None, :])
        right = tl.load(weight + steps[:, None] * N + columns)
        sums = tl.dot(left, right, sums)
    sums += tl.load(bias + columns).to(tl.float32)
    tl.store(out + rows * N + columns, sums.to(out.dtype.element_ty))


def dense(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x @ weight + bias`, where whole tiles cover the operands."""
    (rows, depth), width = x.shape, len(bias)
    if rows % _TILE or width % _TILE or depth % _DEPTH:
        raise ValueError(f"Whole tiles do not cover {rows} x {depth} x {width}.")
    out = x.new_empty(rows, width)
    launch = _kernel[width // _TILE, rows // _TILE]
    compiled = launch(
        x, weight, bias, out, depth, width, _TILE, _DEPTH, num_warps=_WARPS, num_stages=_STAGES
    )
    if "wgmma" in compiled.asm["ptx"]:
        raise RuntimeError("This version of Triton ignores DISABLE_MMA_V3.")
    return out
