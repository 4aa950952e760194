"""Moves tokens between padded batches and packed buffers, on the device and in static shapes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused_bert.ops import checks
from jax_fused_bert.ops.unpack import take_rows, unpack_rows

# The kernel uses a warp for each row, so narrower rows would leave lanes idle.
_LEAST_KERNEL_WIDTH = 32
_KERNEL_DTYPES = jnp.float16, jnp.bfloat16, jnp.float32


class Packing:
    """Where the tokens of one `[batch, length]` boolean mask lie in a buffer of `size` rows."""

    def __init__(self, mask: jax.Array, size: int):
        self.mask, self.size = mask, size
        batch, length = mask.shape
        self._real = mask.reshape(-1)
        self._cells = jnp.arange(mask.size, dtype=jnp.int32)
        before = jnp.pad(jnp.cumsum(self._real, dtype=jnp.int32), (1, 0))
        self.cu_seqlens = before[::length] if length else jnp.zeros(batch + 1, jnp.int32)
        # Each cell of padding gets its own row past the end, so that scatters need no atomics.
        self._rows = jnp.where(self._real, before[:-1], size + self._cells)

    @functools.cached_property
    def _sources(self) -> jax.Array:
        """Each row's flat index in the batch. All are out of range if the buffer is too small."""
        nowhere = jnp.full(self.size, self.mask.size, jnp.int32)
        sources = nowhere.at[self._rows].set(self._cells, mode="drop", unique_indices=True)
        if self.size >= self.mask.size:
            return sources
        return jnp.where(self.cu_seqlens[-1] > self.size, nowhere, sources)

    def pack(self, x: jax.Array) -> jax.Array:
        """`[batch, length, ...]` as `[size, ...]`."""
        cells = x.reshape(self.mask.size, *x.shape[2:])
        return _take(cells, self._sources, is_real(self.cu_seqlens, self.size))

    def unpack(self, packed: jax.Array) -> jax.Array:
        """`[size, ...]` as `[batch, length, ...]`."""
        return _take(packed, self._rows, self._real).reshape(self.mask.shape + packed.shape[1:])


def _take(x: jax.Array, index: jax.Array, keep: jax.Array) -> jax.Array:
    """Rows of `x` where `keep`, and else zeros. An index past the end gives NaN in floats."""
    rows, width = jnp.where(keep, index, -1), math.prod(x.shape[1:])
    is_wide = isinstance(width, int) and width >= _LEAST_KERNEL_WIDTH
    if is_wide and x.dtype in _KERNEL_DTYPES and not any(jax.typeof(x).sharding.spec):
        return unpack_rows(x.reshape(x.shape[0], width), rows).reshape(rows.shape + x.shape[1:])
    return take_rows(x, rows)


def zero_unless(keep: jax.Array, x: jax.Array) -> jax.Array:
    """The rows of `[..., width]` where `keep`, and else zeros. `keep` may lack leading axes."""
    return jnp.where(jnp.expand_dims(keep, (*range(x.ndim - 1 - keep.ndim), -1)), x, 0)


def is_real(cu_seqlens: jax.Array, tokens: int) -> jax.Array:
    """Whether each row of a packed buffer belongs to a sequence: `[..., tokens]`."""
    ends = cu_seqlens[..., -1:]
    return jax.lax.broadcasted_iota(jnp.int32, (*ends.shape[:-1], tokens), ends.ndim - 1) < ends


def has_holes(real: Any) -> Any:
    """Whether padding lies between real tokens, for NumPy or JAX booleans of `[batch, length]`."""
    return real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1) > 1


def positions(cu_seqlens: jax.Array, tokens: int) -> jax.Array:
    """Each row's place in its sequence, `[..., tokens]`. Spare rows continue the last sequence."""

    def one_group(offsets: jax.Array) -> jax.Array:
        rows = jnp.arange(tokens, dtype=jnp.int32)
        last = max(offsets.shape[0] - 2, 0)
        sequence = begin = jnp.zeros_like(rows)
        # A binary search, unrolled so that it fuses: a loop would launch kernels at every step.
        for bit in reversed(range(last.bit_length())):
            probe = jnp.minimum(sequence + (1 << bit), last)
            offset = offsets.at[probe].get(mode="promise_in_bounds", wrap_negative_indices=False)
            sequence = jnp.where(offset <= rows, probe, sequence)
            begin = jnp.where(offset <= rows, offset, begin)
        return rows - begin

    return _over_groups(one_group, cu_seqlens.ndim - 1)(cu_seqlens)


_positions = jax.jit(positions, static_argnums=1)


def packed_positions(cu_seqlens: ArrayLike, tokens: int) -> jax.Array:
    """Each packed token's place in its own sequence, counted from 0.

    Args:
      cu_seqlens: Integers, `[..., sequences + 1]`, as in `packed_attention`. It may be traced.
      tokens: The rows of the packed buffer.

    Returns:
      int32 `[..., tokens]`. Spare rows continue the last sequence.

    Example:
      >>> fb.packed_positions(jnp.array([0, 2, 5]), 5)
      Array([0, 1, 0, 1, 2], dtype=int32)
    """
    op = "packed_positions"
    if not jax.export.is_symbolic_dim(tokens):
        tokens = checks.count(op, "tokens", tokens)
    checks.extent(op, "tokens", tokens)
    return _positions(checks.offsets(op, cu_seqlens, tokens), tokens)


def count_within(flags: jax.Array, positions: jax.Array) -> jax.Array:
    """How many rows of its sequence are flagged, up to and including each row."""
    total = jnp.cumsum(flags, -1, dtype=jnp.int32)
    before = jnp.where(positions == 0, total - flags.astype(jnp.int32), 0)
    return total - jax.lax.cummax(before, before.ndim - 1)


def shard_like(x: jax.Array, like: jax.Array, axes: int) -> jax.Array:
    """`x`, explicitly sharded like `like` along its first axes, as vmap requires of operands."""
    sharding = jax.typeof(like).sharding
    spec = tuple(sharding.spec)[:axes]
    if not any(spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec(*spec)))


def as_mask(op: str, name: str, mask: Any) -> jax.Array:
    """`mask` as an array that is not zero on real tokens. If concrete, it must hold 0 and 1."""
    result = checks.array(op, name, mask)
    if (known := checks.concrete(mask)) is not None:
        # An additive mask, 0 on real tokens and very negative elsewhere, would be read inverted.
        odd = known[(known != 0) & (known != 1)]
        if odd.size:
            raise ValueError(
                f"{op}: {name} must be 1 on real tokens and 0 on padding, got {odd.flat[0]}."
            )
    return result


def _batch_mask(op: str, mask: Any) -> jax.Array:
    checks.cells(op, "mask", mask)
    result = as_mask(op, "mask", mask)
    if result.ndim < 2:
        raise ValueError(f"{op}: mask must have shape [..., batch, length], got {result.shape}.")
    _check_whole(op, "mask", result, slice(-2, None))
    return result


def _check_capacity(op: str, name: str, size: int, mask: Any) -> None:
    if (known := checks.concrete(mask)) is not None:
        needed = (known != 0).sum((-2, -1)).max(initial=0)
        if needed > size:
            raise ValueError(f"{op}: {name} must hold the {needed} tokens of mask, got {size}.")


def _check_whole(op: str, name: str, array: jax.Array, axes: slice) -> None:
    if any(tuple(jax.typeof(array).sharding.spec)[axes]):
        raise ValueError(
            f"{op}: the tokens of {name} must not be sharded, got {jax.typeof(array)}. Give it a "
            f"leading axis with one entry for each shard, or call {op} inside jax.shard_map."
        )


def _over_groups(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


@functools.partial(jax.jit, static_argnames="size")
def _pack(x: jax.Array, mask: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    def one_group(x: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        packing = Packing(mask, size)
        return packing.pack(x), packing.cu_seqlens

    rank = mask.ndim - 2
    return _over_groups(one_group, rank)(x, shard_like(mask.astype(bool), x, rank))


@jax.jit
def _unpack(packed: jax.Array, mask: jax.Array) -> jax.Array:
    def one_group(packed: jax.Array, mask: jax.Array) -> jax.Array:
        return Packing(mask, packed.shape[0]).unpack(packed)

    rank = mask.ndim - 2
    return _over_groups(one_group, rank)(packed, shard_like(mask.astype(bool), packed, rank))


def pack(x: ArrayLike, mask: ArrayLike, *, size: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Removes the padding from a batch, and lays its sequences end to end.

    Args:
      x: `[..., batch, length, *features]`, in any dtype.
      mask: `[..., batch, length]`, 1 on real tokens and 0 on padding, which may lie anywhere. It
        may be traced. Each entry of its leading axes is packed on its own.
      size: The rows of the result; `batch * length` by default, which always suffice. If the
        tokens do not fit, a concrete mask is a ValueError. With a traced one, every row is NaN
        (the lowest signed integer, the highest unsigned one, or True) and `cu_seqlens` ends
        beyond `size`.

    Returns:
      The tokens, `[..., size, *features]` with zeros in the spare rows, and int32 `cu_seqlens`,
      `[..., batch + 1]`.

    Example:
      >>> fb.pack(jnp.array([[7, 8, 0], [0, 0, 9]]), jnp.array([[1, 1, 0], [0, 0, 1]]))
      (Array([7, 8, 9, 0, 0, 0], dtype=int32), Array([0, 2, 3], dtype=int32))
    """
    real, x = _batch_mask("pack", mask), checks.array("pack", "x", x)
    if x.shape[: real.ndim] != real.shape:
        raise ValueError(
            f"pack: the shape of x must start with that of mask, {real.shape}, got {x.shape}."
        )
    _check_whole("pack", "x", x, slice(real.ndim - 2, real.ndim))
    if size is None:
        return _pack(x, real, real.shape[-2] * real.shape[-1])
    size = checks.count("pack", "size", size)
    checks.extent("pack", "size", size)
    _check_capacity("pack", "size", size, mask)
    return _pack(x, real, size)


def unpack(packed: ArrayLike, mask: ArrayLike) -> jax.Array:
    """Puts packed tokens back where `mask` has them: the inverse of `pack`.

    Args:
      packed: `[..., size, *features]`. Its spare rows may hold anything.
      mask: `[..., batch, length]`, as in `pack`. If it has more than `size` tokens, that is a
        ValueError if it is concrete, and the missing tokens are NaN if it is traced.

    Returns:
      `[..., batch, length, *features]`, with zeros on padding.

    Example:
      >>> fb.unpack(jnp.array([7, 8, 9]), jnp.array([[1, 1, 0], [0, 0, 1]]))
      Array([[7, 8, 0], [0, 0, 9]], dtype=int32)
    """
    packed, real = checks.array("unpack", "packed", packed), _batch_mask("unpack", mask)
    groups = real.shape[:-2]
    if packed.ndim <= len(groups) or packed.shape[: len(groups)] != groups:
        raise ValueError(
            f"unpack: packed must have shape [..., size, *features] with the leading axes of "
            f"mask, {groups}, got {packed.shape}."
        )
    _check_whole("unpack", "packed", packed, slice(len(groups), len(groups) + 1))
    _check_capacity("unpack", "the rows of packed", packed.shape[len(groups)], mask)
    return _unpack(packed, real)
