"""One typical call of each op, for tests that put every op through the same treatment."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import jax_fused_bert as fb
from jax_fused_bert.ops.unpack import unpack_rows
from support import layers, oracles


class Sizes(NamedTuple):
    tokens: int
    heads: int
    head_size: int

    @property
    def width(self):
        return self.heads * self.head_size


TINY = Sizes(tokens=6, heads=2, head_size=4)
# Multiples of 64, at a width whose norm is fused, so that the Hopper kernels take the calls.
ALIGNED = Sizes(tokens=64, heads=6, head_size=64)


class Draw:
    """Makes random operands. `rows`, `ids` and `offsets` have a batch axis, and others do not."""

    def __init__(self, seed, batch, sizes, dtype):
        self.rng, self.batch, self.dtype = np.random.default_rng(seed), batch, dtype
        self.tokens, self.heads, self.head_size, self.width = *sizes, sizes.width

    def normal(self, *shape, mean=0.0, scale=1.0):
        return (mean + scale * self.rng.standard_normal(shape, np.float32)).astype(self.dtype)

    def rows(self, *shape):
        return self.normal(self.batch, self.tokens, *shape)

    def weight(self, *shape):
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def vector(self, *shape, mean=0.0):
        return self.normal(*shape, mean=mean, scale=0.25)

    def norm(self):
        return {"gamma": self.vector(self.width, mean=1), "beta": self.vector(self.width)}

    def ids(self, limit, *shape):
        return self.rng.integers(limit, size=(self.batch, *shape), dtype=np.int32)

    def places(self, count):
        """Rows that are all different, of which some are negative."""
        rows = np.arange(min(self.tokens - count, 0) - 2, self.tokens, dtype=np.int32)
        rows = np.tile(rows, (self.batch, 1))
        return self.rng.permuted(rows, axis=1)[:, :count]

    def offsets(self):
        """Two sequences and, mostly, some spare rows."""
        return np.pad(np.sort(1 + self.ids(self.tokens, 2)), [(0, 0), (1, 0)])


@dataclass(frozen=True)
class Subject:
    """A call of an op.

    Attributes:
      op: The function.
      steps: The names of the handlers that it runs, in order and separated by spaces.
      draw: Gives the operands with a batch axis, and the parameters, each by name.
      apply: `apply(op, **operands)` makes the call.
      formula: The op in NumPy, unless `oracles` has it under the same name.
    """

    op: Callable
    steps: str
    draw: Callable[[Draw], tuple[dict, dict]]
    apply: Callable = lambda op, **operands: op(**operands)
    formula: Callable | None = None

    def __call__(self, operands):
        return self.apply(self.op, **operands)

    def oracle(self, operands):
        return self.apply(self.formula or getattr(oracles, self.op.__name__), **operands)

    def operands(self, *, seed=0, batch=2, sizes=TINY, dtype=np.float32):
        batched, parameters = self.draw(Draw(seed, batch, sizes, dtype))
        return batched | parameters

    @property
    def handlers(self):
        return self.steps.split()

    @property
    def batched(self):
        """The names of the operands that have a batch axis."""
        return list(self.draw(Draw(0, 1, TINY, np.float32))[0])

    @property
    def subsets(self):
        """Every subset of the operands' names if they are few, or else each alone and all."""
        names = list(self.operands())
        counts = range(1, len(names) + 1) if len(names) <= 3 else (1, len(names))
        return [subset for count in counts for subset in itertools.combinations(names, count)]


def unpack_formula(packed, rows):
    """Rows that are out of range pick the NaN or the zeros that are appended."""
    zeros = np.zeros((*packed.shape[:-2], 1, packed.shape[-1]), packed.dtype)
    padded = np.concatenate([packed, np.full_like(zeros, np.nan), zeros], -2)
    return np.take_along_axis(padded, rows.clip(-1, packed.shape[-2])[..., None], -2)


def _apply_layer(op, x, cu_seqlens, **stacks):
    sizes = TINY if x.shape[-1] == TINY.width else ALIGNED
    return op(x, x, cu_seqlens, stacks, layers.spec_of(sizes.heads, sizes.head_size))[0]


SUBJECTS = {
    "layer_norm": Subject(
        fb.layer_norm,
        "layer_norm",
        lambda d: (
            {"x": d.rows(d.width), "residual": d.rows(d.width)},
            {"bias": d.vector(d.width)} | d.norm(),
        ),
    ),
    "embedding_layer_norm": Subject(
        fb.embedding_layer_norm,
        "embedding_layer_norm",
        lambda d: (
            {"word_ids": d.ids(11, d.tokens), "type_ids": d.ids(2, d.tokens)},
            {"words": d.normal(11, d.width), "types": d.normal(2, d.width)} | d.norm(),
        ),
        lambda op, words, types, word_ids, type_ids, **norm: op(
            [words, types], [word_ids, type_ids], **norm
        ),
    ),
    "linear": Subject(
        fb.linear,
        "linear",
        lambda d: (
            {"x": d.rows(2 * d.width), "residual": d.rows(d.width)},
            {"weight": d.weight(2 * d.width, d.width), "bias": d.vector(d.width)} | d.norm(),
        ),
        lambda op, gamma, beta, **rest: op(**rest, norm=(gamma, beta)),
    ),
    "gated_linear": Subject(
        fb.linear,
        "linear",
        lambda d: (
            {"x": d.rows(d.width), "residual": d.rows(d.width)},
            {"weight": d.weight(d.width, 2 * d.width), "gamma": d.vector(d.width, mean=1)},
        ),
        lambda op, gamma, **rest: op(
            **rest, activation="silu", gated=True, norm=(gamma, None), norm_type="rms"
        ),
    ),
    "rope": Subject(
        fb.rope,
        "rope",
        lambda d: ({"x": d.rows(d.heads, d.head_size), "positions": d.ids(9, d.tokens)}, {}),
        lambda op, **operands: op(**operands, theta=100),
    ),
    "normed_rope": Subject(
        fb.rope,
        "rope",
        lambda d: (
            {"x": d.rows(d.heads + 1, d.head_size), "positions": d.ids(9, d.tokens)},
            {"gamma": d.vector(d.heads, d.head_size, mean=1)},
        ),
        lambda op, **operands: op(**operands, theta=100, rotated_heads=len(operands["gamma"])),
    ),
    "gemm": Subject(
        fb.gemm,
        "gemm",
        lambda d: (
            {"a": d.rows(2 * d.width), "c": d.rows(d.width)},
            {"b": d.weight(2 * d.width, d.width), "alpha": d.normal(), "beta": d.normal()},
        ),
    ),
    "batched_gemm": Subject(
        fb.gemm,
        "gemm",
        lambda d: ({"a": d.rows(d.width), "b": d.weight(d.batch, d.tokens, d.head_size)}, {}),
        lambda op, a, b: op(a, b, transpose_a=True),
    ),
    "packed_attention": Subject(
        fb.packed_attention,
        "packed_attention",
        lambda d: (
            {"qkv": d.rows(3, d.heads, d.head_size), "cu_seqlens": d.offsets()},
            {"relative_bias": d.normal(d.heads, 5)},
        ),
    ),
    "dot_product_attention": Subject(
        fb.dot_product_attention,
        "padded_attention",
        lambda d: (
            {name: d.rows(d.heads, d.head_size) for name in ("query", "key", "value")}
            | {"key_value_seq_lengths": 1 + d.ids(d.tokens)},
            {"bias": d.normal(d.heads, d.tokens, d.tokens)},
        ),
    ),
    "padded_attention": Subject(
        fb.padded_attention,
        "padded_attention",
        lambda d: (
            {
                "qkv": d.rows(3, d.heads, d.head_size),
                "key_mask": oracles.pack_key_mask(d.ids(4, d.tokens)),
            },
            {},
        ),
    ),
    "fused_layer": Subject(
        layers.second_layer,
        layers.STEPS,
        lambda d: (
            {"x": d.rows(d.width), "cu_seqlens": d.offsets()},
            layers.draw_stacks(d, layers.spec_of(d.heads, d.head_size)),
        ),
        _apply_layer,
        layers.formula,
    ),
    "unpack": Subject(
        unpack_rows,
        "unpack",
        lambda d: ({"packed": d.rows(d.width), "rows": d.places(9)}, {}),
        formula=unpack_formula,
    ),
}
