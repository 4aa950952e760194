"""Where the sequences of a call lie among its states, for the heads that read one row of each.

States are `[..., tokens, width]`. A padded batch is a group for each sequence, so what is found has
the shape `[batch, 1]` there, and `[..., sequences]` for packed tokens.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert.ops import packing
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.unpack import take_rows


class Padded(NamedTuple):
    """Those of a mask of `[batch, length]`."""

    real: jax.Array

    def first(self) -> jax.Array:
        """The row of each one's first token. That of an empty one is past the end."""
        length = self.real.shape[1]
        return jnp.where(self.real, _rows(self.real), length).min(1, keepdims=True, initial=length)

    def last(self, flags: jax.Array) -> jax.Array:
        """The row of each one's last token that is flagged, or else of its first."""
        rows = jnp.where(self.real & flags, _rows(flags), 0)
        return jnp.maximum(rows.max(1, keepdims=True, initial=0), self.first())

    def mean(self, x: jax.Array) -> jax.Array:
        """The mean of each one's rows, in at least float32. All other rows must be zero."""
        x, count = widen(x), self.real.sum(1, keepdims=True)
        return x.sum(1, keepdims=True) / jnp.maximum(count, 1).astype(x.dtype)[..., None]


class Packed(NamedTuple):
    """Those of offsets into so many tokens, with the methods of `Padded`."""

    cu_seqlens: jax.Array
    tokens: int

    @property
    def real(self) -> jax.Array:
        return packing.is_real(self.cu_seqlens, self.tokens)

    def first(self) -> jax.Array:
        begins = self.cu_seqlens[..., :-1]
        return jnp.where(begins < self.cu_seqlens[..., 1:], begins, self.tokens)

    def last(self, flags: jax.Array) -> jax.Array:
        latest = jax.lax.cummax(jnp.where(flags, _rows(flags), 0), flags.ndim - 1)
        find = jnp.vectorize(take_rows, signature="(t),(s)->(s)")
        ends, first = (
            jnp.broadcast_to(x, (*flags.shape[:-1], x.shape[-1]))
            for x in (self.cu_seqlens[..., 1:], self.first())
        )
        return jnp.maximum(find(latest, packing.shard_like(ends - 1, flags, flags.ndim - 1)), first)

    def mean(self, x: jax.Array) -> jax.Array:
        def one_group(x: jax.Array, offsets: jax.Array) -> jax.Array:
            # Each sum lands in its sequence's first row.
            begins = _rows(x[:, 0]) - packing.positions(offsets, self.tokens)
            sums, lengths = jax.ops.segment_sum(x, begins, self.tokens), jnp.diff(offsets)
            sums = take_rows(sums, jnp.where(lengths > 0, offsets[:-1], -1))
            return sums / jnp.maximum(lengths, 1).astype(x.dtype)[:, None]

        offsets = jnp.broadcast_to(self.cu_seqlens, (*x.shape[:-2], self.cu_seqlens.shape[-1]))
        offsets = packing.shard_like(offsets, x, x.ndim - 2)
        return jnp.vectorize(one_group, signature="(t,w),(o)->(s,w)")(widen(x), offsets)


def _rows(like: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(
        jnp.int32, (1,) * (like.ndim - 1) + like.shape[-1:], like.ndim - 1
    )
