"""The pre-norm families in stock JAX, on a padded batch."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.architectures import Size


def _norm(x: jax.Array, gamma: jax.Array, size: Size) -> jax.Array:
    z = x.astype(jnp.float32)
    z = z if size.family.norm == "rms" else z - z.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(z).mean(-1, keepdims=True) + size.family.epsilon)
    return (z * scale * gamma).astype(x.dtype)


def _rotated(heads: jax.Array, theta: float) -> jax.Array:
    _, length, _, width = heads.shape
    angles = jnp.arange(length)[:, None, None] / theta ** (jnp.arange(0, width, 2) / width)
    (low, high), cos, sin = jnp.split(heads, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(heads.dtype)


@functools.partial(jax.jit, static_argnames=("size", "theta", "window", "implementation"))
def _layer(
    residual: jax.Array,
    x: jax.Array,
    p: dict[str, Any],
    lengths: Any,
    size: Size,
    theta: float,
    window: int | None,
    implementation: str,
) -> tuple[jax.Array, jax.Array]:
    """The residual after the layer, and its norm for whatever follows."""
    by_head = *x.shape[:2], -1, size.head_width
    query, key, value = ((x @ weight).reshape(by_head) for weight in p["qkv_weight"])
    if size.family.head_norm:
        query, key = map(functools.partial(_norm, size=size), (query, key), p["head_gamma"])
    # cuDNN has no window to the right of a query, so it takes this one as a mask.
    places = jnp.arange(x.shape[1])
    mask = None if window is None else abs(places[:, None] - places) <= window
    context = jax.nn.dot_product_attention(
        _rotated(query, theta),
        _rotated(key, theta),
        value,
        mask=mask,
        is_causal=size.family.is_causal,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
    residual += context.reshape(*x.shape[:2], -1) @ p["out_weight"]
    gate, up = jnp.split(_norm(residual, p["attention_gamma"], size) @ p["up_weight"], 2, -1)
    gate = jax.nn.gelu(gate, False) if size.family.activation == "gelu" else jax.nn.silu(gate)
    residual += (gate * up) @ p["down_weight"]
    return residual, _norm(residual, p["output_gamma"], size)


def encoder(size: Size, implementation: str) -> Callable[..., jax.Array]:
    """A function of the embedding's parameters, each layer's, the ids and the lengths."""

    def encode(embedding: Any, layers: Any, ids: jax.Array, lengths: Any) -> jax.Array:
        words = embedding["word_table"][ids]
        x = _norm(words, embedding["gamma"], size)
        residual = x if size.family.norms_embedding else words
        for p, (theta, window) in zip(layers, itertools.cycle(size.family.attention)):
            residual, x = _layer(residual, x, p, lengths, size, theta, window, implementation)
        return x

    return encode
