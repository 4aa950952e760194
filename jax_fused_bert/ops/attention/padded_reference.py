"""The reference for attention on padded input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import NUMBER, Arrays
from jax_fused_bert.ops.attention.key_mask import unpack_key_mask
from jax_fused_bert.ops.attention.reference import Attention
from jax_fused_bert.ops.dropout import draw_scores, drop
from jax_fused_bert.ops.numerics import contract

# Scores are computed for this many queries at a time, which keeps memory linear in the length.
_QUERY_BLOCK = 512

# The operands that are per sequence.
_EXTRAS = "bias", "mask", "key_mask", "query_seq_lengths", "key_value_seq_lengths", NUMBER


def reference(operands: Arrays, **options: Any) -> Arrays:
    """Attention for one sequence, or for the batch of a sequence-major layout."""
    call = Attention(operands, **options)
    attend: Callable[..., Arrays] = functools.partial(_attend, call)
    if "B" in call.layout:
        attend = jax.vmap(attend, out_axes=1)
    extras = {name: x for name, x in operands.items() if name in _EXTRAS}
    results = attend(call.query, call.key, call.value, extras)
    return results | call.results(results["out"])


def _attend(
    call: Attention, query: jax.Array, key: jax.Array, value: jax.Array, extras: Arrays
) -> Arrays:
    (tokens, heads, head_size), (key_tokens, key_heads, _) = query.shape, key.shape
    keys = jnp.arange(key_tokens)
    real_keys = keys < extras.get("key_value_seq_lengths", key_tokens)
    key_length = real_keys.sum()
    if "key_mask" in extras:
        real_keys &= unpack_key_mask(extras["key_mask"], key_tokens)
    # Padding may hold NaN, which a weight of zero would not remove.
    key, value = (jnp.where(real_keys[:, None, None], x, 0) for x in (key, value))

    def row_of(name: str, position: jax.Array) -> jax.Array:
        rows = extras[name]
        return rows[:, 0 if rows.shape[1] == 1 else position]

    @jax.checkpoint
    def attend_one(item: tuple[jax.Array, jax.Array]) -> Arrays:
        position, row = item
        real = position < extras.get("query_seq_lengths", tokens)
        row = jnp.where(real, row, 0).reshape(key_heads, -1, head_size)
        products = contract("kgh,skh->kgs", row, key, call.tf32)
        scores = call.scale * products.reshape(heads, key_tokens)
        visible = (real & real_keys & call.in_window(keys - position))[None]
        if "bias" in extras:
            scores += row_of("bias", position).astype(scores.dtype)
        if "mask" in extras:
            visible &= row_of("mask", position)
        scores = jnp.where(visible, scores, -jnp.inf)
        row_max = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
        no_keys = row_max == -jnp.inf
        weights = call.round(jnp.exp(scores - jnp.where(no_keys, 0, row_max)), key_length)
        total = jnp.where(no_keys, 1, weights.sum(-1, keepdims=True))
        weights /= total
        if call.seed is not None:
            rows, rate = (0, position, jnp.arange(heads), extras[NUMBER]), call.dropout_rate
            weights = drop(weights, draw_scores(call.seed, rate, rows, key_tokens), rate)
        weights = weights.astype(value.dtype).reshape(*row.shape[:2], key_tokens)
        out = contract("kgs,skh->kgh", weights, value, call.tf32).reshape(heads, head_size)
        if call.value_scale is not None:
            out *= call.value_scale
        return {"out": jnp.where(no_keys, 0, out), "lse": (row_max + jnp.log(total))[:, 0]}

    items = jnp.arange(tokens), query
    if isinstance(tokens, int) and tokens > _QUERY_BLOCK:
        return jax.lax.map(attend_one, items, batch_size=_QUERY_BLOCK)
    return jax.vmap(attend_one)(items)
