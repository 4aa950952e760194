"""Reduces the packed states of each text to one vector, in float32 and deterministically."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert.ops import packing
from jax_fused_bert.ops.numerics import ACTIVATIONS, contract, widen


class _Texts(NamedTuple):
    """Where the texts lie, and from which row on each is pooled."""

    cu_seqlens: jax.Array
    begins: jax.Array

    @property
    def ends(self) -> jax.Array:
        return self.cu_seqlens[1:]

    @property
    def lengths(self) -> jax.Array:
        return jnp.maximum(self.ends - self.begins, 1).astype(jnp.float32)[:, None]

    def members(self, tokens: int) -> jax.Array:
        """Whether each token is pooled into each text: `[texts, tokens]`."""
        rows = jnp.arange(tokens, dtype=jnp.int32)[None, :]
        return (self.begins[:, None] <= rows) & (rows < self.ends[:, None])


def _sum(states: jax.Array, texts: _Texts) -> jax.Array:
    # A segment sum would add with atomics on a GPU, in an order that varies. Zeros and ones are
    # exact in every dtype, so this product loses nothing and runs on tensor cores.
    members = texts.members(len(states))
    # Zero times NaN would carry one text's overflow into all the others.
    finite = jnp.isfinite(states).all(-1)
    states = jnp.where(finite[:, None], states, 0)
    sums = contract("st,tw->sw", members.astype(states.dtype), states, tf32=False)
    return jnp.where((members & ~finite).any(-1, keepdims=True), jnp.nan, sums)


def _weighted_mean(states: jax.Array, texts: _Texts) -> jax.Array:
    weights = packing.positions(texts.cu_seqlens, len(states)).astype(jnp.float32)[:, None] + 1
    return _sum(widen(states) * weights, texts) / jnp.maximum(_sum(weights, texts), 1)


def _max(states: jax.Array, texts: _Texts) -> jax.Array:
    # Rows that are not pooled count as one more text, which is dropped.
    members, count = texts.members(len(states)), len(texts.begins)
    return jax.ops.segment_max(
        widen(states), jnp.where(members.any(0), members.argmax(0), count), count
    )


MODES: dict[str, Callable[[jax.Array, _Texts], jax.Array]] = {
    "cls": lambda states, texts: widen(states.at[texts.begins].get(mode="clip")),
    "lasttoken": lambda states, texts: widen(states.at[texts.ends - 1].get(mode="clip")),
    "max": _max,
    "mean": lambda states, texts: _sum(states, texts) / texts.lengths,
    "mean_sqrt_len_tokens": lambda states, texts: _sum(states, texts) / jnp.sqrt(texts.lengths),
    "weightedmean": _weighted_mean,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """`activation(x @ weight + bias)`."""

    weight: jax.Array
    bias: jax.Array
    activation: str | None = dataclasses.field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        y = contract("...k,kn->...n", x, self.weight, tf32=False)
        y += jax.lax.broadcast_to_rank(self.bias, y.ndim)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normalize:
    """Scales each vector to length 1."""

    def __call__(self, x: jax.Array) -> jax.Array:
        # The floor is inside the root, whose derivative at an empty text's zeros would be infinite.
        return x / jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pooler:
    """The results of some of `MODES` side by side, and the steps that follow."""

    modes: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    includes_prompt: bool = dataclasses.field(default=True, metadata={"static": True})
    steps: tuple[Dense | Normalize, ...] = ()

    def then(self, step: Dense | Normalize) -> "Pooler":
        return dataclasses.replace(self, steps=(*self.steps, step))

    @property
    def width(self) -> int | None:
        """The width of the states that it needs, or None if any will do."""
        inputs = [len(step.weight) for step in self.steps if isinstance(step, Dense)]
        return inputs[0] // len(self.modes) if inputs else None

    @property
    def reads_first_token_only(self) -> bool:
        return self.modes == ("cls",) and self.includes_prompt

    def dimension(self, width: int) -> int:
        """The length of a result, for states of this width."""
        lengths = [len(step.bias) for step in self.steps if isinstance(step, Dense)]
        return lengths[-1] if lengths else len(self.modes) * width

    def __call__(
        self, states: jax.Array, cu_seqlens: jax.Array, prompt_length: jax.Array | int = 0
    ) -> jax.Array:
        """`[tokens, width]`, with zeros in its spare rows, as `[texts, dimension]`."""
        texts = _Texts(cu_seqlens, cu_seqlens[:-1] + (0 if self.includes_prompt else prompt_length))
        pooled = jnp.concatenate([MODES[mode](states, texts) for mode in self.modes], -1)
        return self.finish(packing.zero_unless(texts.begins < texts.ends, pooled))

    def finish(self, pooled: jax.Array) -> jax.Array:
        """The steps that follow the pooling."""
        pooled = pooled.astype(jnp.float32)
        for step in self.steps:
            pooled = step(pooled)
        return pooled
