"""What is timed in training. Each kind of case extends the forward one, and has its inputs.

A gradient's program takes the cotangent as an argument and returns the forward result too, so that
no compiler can drop any of the work.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks import cases, data
from benchmarks.architectures import SIZES, Size
from benchmarks.cases import BATCHES, MODEL_BATCHES, ROWS, Batch, Case

RATE = 0.1
# A raw PRNG key, which is an argument like any other.
KEY = np.array([0, 1], np.uint32)
QKV = "query", "key", "value"
TABLES = "word_table", "position_table", "type_table"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class AttentionGrad(cases.PackedAttention):
    dropout_rate: float = 0.0

    def operands(self) -> Arrays:
        return dict(zip(QKV, self.qkv().swapaxes(0, 1), strict=True))

    def cotangent(self) -> np.ndarray:
        return self.normal("cotangent", self.batch.tokens, self.heads, self.head_size)


class PaddedAttentionGrad(cases.PaddedAttention):
    def operands(self) -> Arrays:
        return dict(zip(QKV, self.inputs(), strict=True))

    def cotangent(self) -> np.ndarray:
        """Zero on padding."""
        shape = self.batch.tokens, self.heads, self.head_size
        return self.batch.pad(self.normal("cotangent", *shape))


class DropoutNorm(cases.LayerNorm):
    """`norm(dropout(x + bias) + residual)`, forward only."""

    def operands(self) -> Arrays:
        return dict(zip(("x", "bias", "residual", "gamma", "beta"), self.inputs(), strict=True))


class DropoutNormGrad(DropoutNorm):
    def cotangent(self) -> np.ndarray:
        return self.normal("cotangent", self.rows, self.width)


@dataclass(frozen=True)
class EmbeddingGrad(cases.Embedding):
    """With float32 tables. With `one_row`, every token has the first id of each."""

    one_row: bool = False

    def operands(self) -> Arrays:
        tables, _, gamma, beta = self.inputs()
        wide = (data.normal(f"table{len(x)}", *x.shape, dtype=np.float32) for x in tables)
        return dict(zip(TABLES, wide, strict=True)) | {"gamma": gamma, "beta": beta}

    def ids(self) -> list[np.ndarray]:
        return [np.zeros_like(x) if self.one_row else x for x in self.inputs()[1]]

    def cotangent(self) -> np.ndarray:
        return self.normal("cotangent", self.rows, self.width)


class LinearGrad(cases.Linear):
    def operands(self) -> Arrays:
        names = "x", "weight", "bias", "residual", "gamma", "beta"
        return dict(zip(names, self.inputs(), strict=False))

    def cotangent(self) -> np.ndarray:
        return self.normal("cotangent", self.rows, self.width)


@dataclass(frozen=True)
class Train(cases.Encoder):
    """The gradients of float32 parameters, computed in `dtype` with hidden dropout only."""

    dropout_rate: float = RATE

    @property
    def is_awaited(self) -> bool:
        return False

    @property
    def param_dtype(self) -> np.dtype:
        return data.FLOAT32

    def cotangent(self) -> np.ndarray:
        """Packed, `[tokens, width]`."""
        return self.normal("cotangent", self.batch.tokens, self.size.width)


def _training() -> Iterator[Case]:
    base = SIZES["base"]
    for name in ("passages", "full128", "sentences", "batch32"):
        yield Train(f"train/{name}", MODEL_BATCHES[name], base)
    for prefix, rate in (("attention_grad", 0.0), ("attention_dropout_grad", RATE)):
        for name in ("sentences", "passages", "full128", "full384"):
            yield AttentionGrad(f"{prefix}/{name}", BATCHES[name], base.heads, 64, rate)
    yield AttentionGrad("attention32_grad/sentences", BATCHES["sentences"], base.heads, 32)
    yield PaddedAttentionGrad("mask_grad/full384", BATCHES["full384"], base.heads, 64, "mask")
    long = Batch.full(ROWS // 2048, 2048)
    yield PaddedAttentionGrad("dense128_grad/2048", long, base.width // 128, 128, "none")
    yield DropoutNorm("dropout_norm", ROWS, base.width)
    yield DropoutNormGrad("dropout_norm_grad", ROWS, base.width)
    yield EmbeddingGrad("embedding_grad", ROWS, base.width)
    yield EmbeddingGrad("embedding_grad/one_row", ROWS, base.width, one_row=True)
    yield from cases.projections("linear_grad/{}", ROWS, base, LinearGrad)


def _smoke() -> Iterator[Case]:
    ragged, full = Batch.ragged(5, median=12, shortest=1, padded=32), Batch.full(2, 32)
    size = Size(width=64, heads=2, inner=128, layers=2)
    yield Train("smoke/train", ragged, size)
    yield Train("smoke/train_no_dropout", full, size, dropout_rate=0.0)
    yield AttentionGrad("smoke/attention_grad", ragged, 2, 32)
    yield AttentionGrad("smoke/attention_dropout_grad", full, 2, 32, RATE)
    yield PaddedAttentionGrad("smoke/mask_grad", ragged, 2, 32, "mask")
    yield PaddedAttentionGrad("smoke/dense_grad", full, 2, 32, "none")
    # Wide enough for norms to be alike under different masks.
    yield DropoutNorm("smoke/dropout_norm", 32, 512)
    yield DropoutNormGrad("smoke/dropout_norm_grad", 32, 512)
    yield EmbeddingGrad("smoke/embedding_grad", 16, size.width, one_row=True)
    yield from cases.projections("smoke/{}_grad", 16, size, LinearGrad)


SUITES: dict[str, list[Case]] = {"training": list(_training()), "training_smoke": list(_smoke())}
