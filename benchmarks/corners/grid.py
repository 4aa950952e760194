"""The shapes. Each runs under jit, forward and for its gradient; some also mapped or eagerly."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.architectures import Size
from benchmarks.cases import Batch
from benchmarks.corners import contenders as make
from benchmarks.corners.contenders import Pair

BF16, F16, F32, FP8 = "bfloat16", "float16", "float32", "float8_e4m3fn"
VMAP, EAGER = ("vmap",), ("eager",)

_SHORT = Batch.ragged(300, median=20, shortest=1, padded=100)
_MEDIUM = Batch.ragged(40, median=200, shortest=8, padded=450)
_LONG = Batch.ragged(6, median=1500, shortest=100, padded=3000)
_FEW = Batch.ragged(3, median=12, shortest=2, padded=20)
_LOPSIDED = Batch(np.array([*[9] * 1000, 512, *[7] * 1000], np.int32), 512)
_TINY_BERT, _MINI_LM = Size(312, 12, 1200, 4), Size(384, 12, 1536, 2)
_SMALLEST, _BASE = Size(128, 2, 512, 2), Size(768, 12, 3072, 2)
_LARGE, _HUGE = Size(1024, 16, 4096, 2), Size(2048, 16, 8192, 2)

# Lengths are even, since cuDNN has no gradient for others.
# The arguments of each function in `contenders`, and after them any further ways to call it.
_SHAPES: dict[Callable[..., Pair], list[tuple[Any, ...]]] = {
    make.layer_norm: [
        (BF16, 1, 768, "skip", EAGER),
        (F16, 77, 312, "plain", VMAP),
        (F32, 500, 769, "skip"),
        (BF16, 100_000, 128, "skip"),
        (BF16, 1_000_000, 128, "skip"),
        (F32, 100_000, 128, "plain"),
        (F16, 60_000, 256, "plain"),
        (BF16, 50_000, 312, "skip", VMAP),
        (F32, 20_000, 384, "dropout"),
        (F16, 30_000, 512, "dropout"),
        (F32, 20_000, 768, "skip", EAGER),
        (BF16, 200_000, 768, "plain"),
        (BF16, 20_000, 769, "skip", VMAP),
        (F16, 20_000, 769, "plain"),
        (F32, 20_000, 769, "plain"),
        (BF16, 15_000, 1024, "plain"),
        (F16, 10_000, 1280, "skip"),
        (BF16, 9000, 2048, "dropout"),
        (F32, 5000, 2560, "skip"),
        (BF16, 5000, 4096, "plain"),
        (F16, 50, 4096, "skip"),
        (BF16, 40_000, 312, "int8"),
        (BF16, 5000, 4096, "int8"),
    ],
    make.embedding: [
        (BF16, 1, 768, 3, EAGER),
        (F32, 300, 384, 3, VMAP),
        (BF16, 100_000, 128, 3),
        (F32, 1_000_000, 128, 3),
        (F16, 30_000, 312, 2, VMAP),
        (F32, 10_000, 768, 5),
        (BF16, 10_000, 769, 3),
        (F32, 10_000, 769, 1),
        (F32, 9000, 1024, 3),
        (BF16, 3000, 4096, 1),
    ],
    make.linear: [
        (BF16, 1, 768, 768, "bias", EAGER),
        (F16, 1, 4096, 4096, "gelu"),
        (F32, 1, 768, 3072, "gelu"),
        (BF16, 16, 3072, 768, "norm"),
        (F32, 100, 384, 384, "norm", VMAP),
        (F32, 200, 3072, 768, "bias"),
        (BF16, 200, 769, 769, "bias"),
        (F16, 700, 1024, 4096, "gelu", VMAP),
        (BF16, 100_000, 128, 128, "norm"),
        (BF16, 1_000_000, 128, 128, "norm"),
        (F16, 100_000, 128, 512, "gelu"),
        (BF16, 30_000, 312, 1200, "gelu", VMAP),
        (F16, 30_000, 1200, 312, "norm"),
        (BF16, 30_000, 312, 312, "bias"),
        (BF16, 10_000, 769, 769, "bias"),
        (F16, 10_000, 769, 3076, "gelu"),
        (BF16, 10_000, 3076, 769, "norm"),
        (BF16, 20_000, 768, 2, "bias"),
        (BF16, 2000, 768, 30522, "bias"),
        (BF16, 2000, 768, 30522, "wide"),
        (BF16, 10_000, 768, 2304, "wide"),
        (F32, 10_000, 768, 3072, "gelu", EAGER),
        (F32, 10_000, 3072, 768, "norm", VMAP),
        (F32, 50_000, 128, 128, "bias"),
        (BF16, 5000, 1280, 1280, "norm"),
        (F16, 5000, 2048, 2048, "bias"),
        (BF16, 4000, 4096, 4096, "norm"),
        (BF16, 100_000, 1024, 1024, "bias"),
        (BF16, 300, 512, 2048, "gelu"),
        (F32, 600, 384, 1536, "gelu"),
    ],
    make.linear8: [
        ("int8", 20, 1024, 1024),
        ("int8", 30_000, 312, 1200),
        ("int8", 4000, 4096, 4096, VMAP),
        (FP8, 20_000, 512, 2048),
    ],
    make.gemm: [
        (BF16, 1, 1, 768, 30522, "nt"),
        (F16, 1, 130, 130, 130, "nn", EAGER),
        (BF16, 1, 4096, 4096, 4096, "nn"),
        (F16, 1, 3000, 1024, 3000, "nt", VMAP),
        (BF16, 1, 768, 20_000, 768, "tn"),
        (BF16, 1, 1024, 10_000, 4096, "tn"),
        (F16, 1, 2048, 2048, 2048, "tt"),
        (F32, 1, 2048, 2048, 2048, "nn"),
        (F32, 1, 100, 384, 100_000, "nt"),
        (BF16, 1, 769, 769, 769, "nn"),
        (BF16, 1, 64, 50_000, 64, "nn"),
        (BF16, 400, 128, 64, 128, "nt", VMAP),
        (F16, 100, 500, 500, 64, "nn"),
        (F32, 100, 200, 26, 200, "nt"),
    ],
    make.attention: [
        (BF16, 1, 2, 12, 64, "plain"),
        (F16, 2, 50, 12, 64, "plain", EAGER),
        (F32, 2, 100, 12, 32, "plain", VMAP),
        (BF16, 100, 100, 12, 26, "plain", VMAP),
        (F16, 30, 500, 12, 26, "key_mask"),
        (F32, 60, 200, 12, 26, "plain"),
        (BF16, 2000, 10, 12, 32, "plain"),
        (F16, 60, 300, 12, 32, "lengths"),
        (BF16, 60, 200, 12, 40, "plain"),
        (BF16, 30, 512, 16, 48, "causal"),
        (BF16, 100, 198, 12, 64, "plain", VMAP),
        (BF16, 1000, 198, 12, 64, "plain"),
        (BF16, 1, 10_000, 12, 64, "plain"),
        (F16, 30, 512, 12, 64, "causal", EAGER),
        (BF16, 4, 4096, 12, 64, "window"),
        (BF16, 60, 250, 16, 64, "key_mask"),
        (BF16, 30, 512, 12, 64, "mask"),
        (F16, 100, 100, 12, 64, "mask"),
        (BF16, 30, 512, 12, 64, "bias"),
        (BF16, 30, 256, 12, 64, "learned_bias"),
        (F16, 30, 100, 12, 64, "cross"),
        (BF16, 16, 1000, 16, 64, "grouped"),
        (BF16, 50, 300, 12, 64, "fused"),
        (F32, 30, 256, 12, 64, "plain"),
        (F32, 8, 1024, 12, 64, "bias"),
        (BF16, 40, 258, 16, 80, "plain"),
        (F16, 16, 700, 8, 96, "lengths"),
        (BF16, 200, 64, 8, 128, "plain"),
        (BF16, 8, 2048, 8, 128, "causal"),
        (F16, 30, 512, 8, 128, "key_mask"),
        (BF16, 16, 512, 8, 128, "bias"),
        (F32, 16, 512, 8, 128, "plain"),
        (F16, 3, 78, 8, 128, "mask"),
        (BF16, 8, 1024, 12, 32, "causal"),
    ],
    make.packed_attention: [
        (BF16, _FEW, 12, 64, EAGER),
        (F16, _SHORT, 12, 26),
        (BF16, _SHORT, 16, 64, VMAP),
        (F32, _SHORT, 12, 32),
        (F16, _MEDIUM, 12, 32),
        (BF16, _MEDIUM, 8, 128),
        (F32, _MEDIUM, 12, 64),
        (BF16, _LONG, 12, 64),
        (BF16, _LOPSIDED, 2, 64),
        (BF16, Batch.full(10_000, 100), 2, 64),
    ],
    make.quantize: [
        (BF16, 100_000, 128, "int8"),
        (F16, 20_000, 769, "int8", VMAP),
        (F32, 5000, 4096, FP8),
    ],
    make.dequantize: [(BF16, 20_000, 1024)],
    make.interleave: [("int8", 20_000, 1024)],
    make.packing: [
        (BF16, _SHORT, 768, "pack", VMAP),
        (F32, _MEDIUM, 312, "pack"),
        (BF16, _SHORT, 768, "unpack"),
        (F16, _MEDIUM, 769, "unpack"),
    ],
    make.model: [
        (BF16, Batch.full(1, 2), _BASE, "padded"),
        (F16, _FEW, _MINI_LM, "padded", EAGER),
        (F32, _FEW, _BASE, "packed"),
        (F32, Batch.full(4, 100), _BASE, "padded"),
        (BF16, _SHORT, _TINY_BERT, "padded"),
        (F16, Batch.full(50, 200), _TINY_BERT, "packed"),
        (F32, Batch.full(50, 200), _BASE, "padded"),
        (F32, _MEDIUM, _MINI_LM, "padded"),
        (BF16, _LOPSIDED, _SMALLEST, "packed"),
        (BF16, Batch.full(1000, 100), _SMALLEST, "padded"),
        (BF16, Batch.full(10_000, 100), _SMALLEST, "padded"),
        (F16, Batch.full(7, 300), _BASE, "packed", VMAP),
        (BF16, _MEDIUM, _LARGE, "padded"),
        (BF16, Batch.full(8, 500), _HUGE, "packed"),
        (BF16, Batch.full(50, 200), _TINY_BERT, "int8"),
        (F16, Batch.full(20, 500), _LARGE, "fp8"),
    ],
}


class Corner(NamedTuple):
    name: str
    build: Callable[[], Pair]
    ways: tuple[str, ...]


def _label(argument: Any) -> str:
    if isinstance(argument, Batch):
        return f"{len(argument.lengths)}{'x' if argument.is_full else '~'}{argument.padded}"
    return f"width{argument.width}" if isinstance(argument, Size) else str(argument)


def _corner(kind: Callable[..., Pair], row: tuple[Any, ...]) -> Corner:
    *arguments, ways = row if type(row[-1]) is tuple else (*row, ())
    name = "/".join([kind.__name__, *map(_label, arguments)])
    return Corner(name, functools.partial(kind, *arguments), ("jit", *ways))


CORNERS = [_corner(kind, row) for kind, rows in _SHAPES.items() for row in rows]
