"""Reduces the packed states of each text to one vector, in float32 and deterministically."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_fused_bert.ops.numerics import contract, widen


def _membership(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    """Whether each token is in each text: `[texts, tokens]`."""
    rows = jnp.arange(len(states), dtype=jnp.int32)[None, :]
    return (cu_seqlens[:-1, None] <= rows) & (rows < cu_seqlens[1:, None])


def _sum(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    # A segment sum would add with atomics on a GPU, in an order that varies. Zeros and ones are
    # exact in every dtype, so this product loses nothing and runs on tensor cores.
    members = _membership(states, cu_seqlens)
    # Zero times NaN would carry one text's overflow into all the others.
    finite = jnp.isfinite(states).all(-1)
    states = jnp.where(finite[:, None], states, 0)
    sums = contract("st,tw->sw", members.astype(states.dtype), states, tf32=False)
    return jnp.where((members & ~finite).any(-1, keepdims=True), jnp.nan, sums)


def _lengths(cu_seqlens: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.diff(cu_seqlens), 1).astype(jnp.float32)[:, None]


def _mean(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    return _sum(states, cu_seqlens) / _lengths(cu_seqlens)


def _mean_sqrt_length(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    return _sum(states, cu_seqlens) / jnp.sqrt(_lengths(cu_seqlens))


def _first(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    return widen(states.at[cu_seqlens[:-1]].get(mode="clip"))


def _max(states: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    # Spare rows count as one more text, which is dropped.
    texts = (cu_seqlens[1:, None] <= jnp.arange(len(states))[None, :]).sum(0)
    return jax.ops.segment_max(widen(states), texts, len(cu_seqlens) - 1, indices_are_sorted=True)


MODES: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "cls": _first,
    "max": _max,
    "mean": _mean,
    "mean_sqrt_len_tokens": _mean_sqrt_length,
}


def pool(
    states: jax.Array, cu_seqlens: jax.Array, modes: Sequence[str], normalize: bool
) -> jax.Array:
    """`[tokens, width]`, with zeros in its spare rows, as `[texts, len(modes) * width]`."""
    pooled = jnp.concatenate([MODES[mode](states, cu_seqlens) for mode in modes], -1)
    pooled = jnp.where(jnp.diff(cu_seqlens)[:, None] > 0, pooled, 0)
    if normalize:
        pooled /= jnp.maximum(jnp.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)
    return pooled.astype(jnp.float32)
