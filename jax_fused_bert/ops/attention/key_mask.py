"""Packed key masks: key `j` is visible if bit `j % 32` of uint32 word `j // 32` is set."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused_bert.ops import checks


def mask_words(length: int) -> int:
    return -(-length // 32)


def pack_key_mask(mask: ArrayLike) -> jax.Array:
    """Packs a padded mask into one bit a key, on the device.

    Args:
      mask: `[..., length]`, true or non-zero for visible keys. Holes and left padding are fine.

    Returns:
      uint32 `[..., ceil(length / 32)]`, for `padded_attention`.
    """
    mask = checks.array("pack_key_mask", "mask", mask)
    if mask.ndim == 0:
        raise ValueError("pack_key_mask: mask must have shape [..., length], got ().")
    return _pack(mask)


@jax.jit
def _pack(mask: jax.Array) -> jax.Array:
    *leading, length = mask.shape
    bits = jnp.pad(mask != 0, [(0, 0)] * len(leading) + [(0, -length % 32)])
    bits = bits.reshape(*leading, mask_words(length), 32).astype(jnp.uint32)
    shifts = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits << shifts).sum(-1, dtype=jnp.uint32)


def key_mask_from_cu_seqlens(cu_seqlens: ArrayLike, length: int) -> jax.Array:
    """The packed key mask of sequences that are padded on the right, built on the device.

    Args:
      cu_seqlens: `[..., sequences + 1]`, the running total of the lengths. It may be traced.
      length: The padded length.

    Returns:
      uint32 `[..., sequences, ceil(length / 32)]`, for `padded_attention`.
    """
    op = "key_mask_from_cu_seqlens"
    lengths = jnp.diff(checks.offsets(op, cu_seqlens, None))[..., None]
    shape = (*lengths.shape[:-1], checks.count(op, "length", length))
    checks.extent(op, "length", shape[-1])
    return _pack(jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) < lengths)


def unpack_key_mask(words: jax.Array, length: int) -> jax.Array:
    """One sequence's mask as `[length]` booleans."""
    keys = jnp.arange(length, dtype=jnp.uint32)
    return (words[keys // 32] >> keys % 32) & 1 == 1
