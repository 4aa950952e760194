"""The reference for attention on packed sequences, and its backward.

Each sequence is cut into tiles of equal size, and a tile attends only within its own sequence.
So memory is linear in the tokens, time is that of the real scores, and no value, not even NaN,
passes between sequences. A loop over one sequence's tiles has a traced length and therefore no
reverse mode, which is why the backward is written out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import NUMBER, Arrays
from jax_fused_bert.ops.attention.reference import Attention, split_qkv
from jax_fused_bert.ops.dropout import SQUARE, draw_scores, drop
from jax_fused_bert.ops.numerics import contract, wide_dtype, widen

Carry = Any


class _Tile(NamedTuple):
    """Consecutive token indices. `real` marks those before the end of their sequence."""

    tokens: jax.Array
    real: jax.Array
    begin: Any = None  # Where the sequence begins.
    length: Any = None  # Its length.

    def of(self, array: jax.Array) -> jax.Array:
        rows = array.at[self.tokens].get(mode="clip")
        return jnp.where(jnp.expand_dims(self.real, range(1, rows.ndim)), rows, 0)


class _Problem(Attention):
    """One call's tiling and scores."""

    def __init__(self, operands: Arrays, *, max_seqlen: int, length_limit: int, **options: Any):
        del max_seqlen  # Only a hint to the kernels.
        super().__init__(operands, **options)
        self.length_limit, self.relative_bias = length_limit, operands.get("relative_bias")
        self.tokens = self.query.shape[0]
        # Offsets are clamped and made monotonic. The spare rows belong to an extra, empty sequence.
        offsets = jax.lax.cummax(operands["cu_seqlens"].clip(0, self.tokens))
        self.begins, self.ends = offsets, jnp.append(offsets[1:], offsets[-1])
        sequences = offsets.shape[0]
        # Tiles near the mean length waste little on either short or long sequences.
        mean = self.tokens // sequences if isinstance(self.tokens // sequences, int) else 64
        self.size = min(max(1 << mean.bit_length(), 16), 128)
        # A sequence's tiles take consecutive slots. This bound on the first needs no prefix sum.
        self.first_slots = self.begins // self.size + jnp.arange(sequences, dtype=jnp.int32)
        self.slots = self.tokens // self.size + sequences

    def tile(self, start: jax.Array, begin: jax.Array, end: jax.Array) -> _Tile:
        tokens = start + jnp.arange(self.size, dtype=jnp.int32)
        return _Tile(tokens, tokens < end, begin, end - begin)

    def scores(
        self, queries: _Tile, keys: _Tile, query: jax.Array, key: jax.Array, relative_bias: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The scores of two tiles, `[queries, heads, keys]`, and which are visible."""
        grouped = query.reshape(self.size, key.shape[1], -1, key.shape[2])
        scores = self.scale * contract("tkgh,skh->tkgs", grouped, key, self.tf32)
        scores = scores.reshape(self.size, -1, self.size)
        distance = keys.tokens[None, :] - queries.tokens[:, None]
        if relative_bias is not None:
            reach = relative_bias.shape[1] // 2
            bias = relative_bias.astype(scores.dtype)[:, distance.clip(-reach, reach) + reach]
            scores += bias.swapaxes(0, 1)
        visible = queries.real[:, None] & keys.real[None, :]
        return scores, (visible & self.in_window(distance))[:, None, :]

    def drop(self, queries: _Tile, keys: _Tile, weights: jax.Array) -> jax.Array:
        """Dropout on `[queries, heads, keys]`."""
        if self.seed is None:
            return weights
        positions, heads = queries.tokens - queries.begin, jnp.arange(weights.shape[1])
        rows = queries.begin, positions[:, None], heads[None, :], self.operands[NUMBER]
        first_key = keys.tokens[0] - keys.begin
        kept = draw_scores(self.seed, self.dropout_rate, rows, self.size, first_key)
        return drop(weights, kept, self.dropout_rate)

    def sweep(
        self,
        visit: Callable[[_Tile, _Tile, Carry], Carry],
        initial: Carry,
        before: int,
        after: int,
    ) -> Carry:
        """Folds `visit(tile, other, carry)` over the tiles within reach of each tile.

        Returns the final carries, stacked by slot.
        """

        def one_slot(slot: jax.Array) -> Carry:
            sequence = jnp.maximum(jnp.searchsorted(self.first_slots, slot, side="right") - 1, 0)
            begin, end = self.begins[sequence], self.ends[sequence]
            start = begin + (slot - self.first_slots[sequence]) * self.size
            low = begin + jnp.maximum(start - begin - before, 0) // SQUARE * SQUARE
            high = jnp.where(start < end, jnp.minimum(end - start, self.size + after) + start, low)
            tile = self.tile(start, begin, end)
            # Tiles past the end of the sequence have no real token, and add nothing.
            reach = self.length_limit or high - low
            return jax.lax.fori_loop(
                jnp.int32(0),
                jnp.int32((reach + self.size - 1) // self.size),
                lambda i, carry: visit(tile, self.tile(low + i * self.size, begin, end), carry),
                initial,
            )

        return jax.lax.map(one_slot, jnp.arange(self.slots, dtype=jnp.int32))

    def by_token(self, by_slot: jax.Array) -> jax.Array:
        """`[slots, size, ...]` as `[tokens, ...]`, with zeros in the spare rows."""
        tokens = jnp.arange(self.tokens, dtype=jnp.int32)
        sequence = jnp.maximum(jnp.searchsorted(self.begins, tokens, side="right") - 1, 0)
        position = tokens - self.begins[sequence]
        real = (position >= 0) & (tokens < self.ends[sequence])
        rows = _Tile(self.first_slots[sequence] * self.size + position, real)
        return rows.of(by_slot.reshape(-1, *by_slot.shape[2:]))

    def zeros(self, *shape: int) -> jax.Array:
        return jnp.zeros((self.size, *shape), wide_dtype(self.query.dtype))

    def attend(self) -> tuple[jax.Array, jax.Array]:
        """The output, in the accumulation dtype, and the log-sum-exp, by online softmax."""
        _, heads, head_size = self.query.shape

        def visible_scores(queries: _Tile, keys: _Tile) -> jax.Array:
            scores, visible = self.scores(
                queries, keys, queries.of(self.query), keys.of(self.key), self.relative_bias
            )
            return jnp.where(visible, scores, -jnp.inf)

        def update_max(queries: _Tile, keys: _Tile, row_max: jax.Array) -> jax.Array:
            return jnp.maximum(row_max, visible_scores(queries, keys).max(-1, keepdims=True))

        lowest = self.zeros(heads, 1) - jnp.inf
        if self.value_scale is not None:
            # Rounded weights cannot be rescaled later, so a first pass finds the row maxima.
            maxima = self.by_token(self.sweep(update_max, lowest, self.left, self.right))

        def visit(queries: _Tile, keys: _Tile, carry: Carry) -> Carry:
            old_max, total, out = carry
            value, scores = keys.of(self.value), visible_scores(queries, keys)
            is_int8 = self.value_scale is not None
            row_max = queries.of(maxima) if is_int8 else scores.max(-1, keepdims=True)
            row_max = jax.lax.stop_gradient(jnp.maximum(old_max, row_max))
            shift = jnp.where(row_max == -jnp.inf, 0, row_max)
            weights, decay = jnp.exp(scores - shift), jnp.exp(old_max - shift)
            weights = self.round(weights, queries.length)
            grouped = self.drop(queries, keys, weights).astype(value.dtype)
            grouped = grouped.reshape(self.size, value.shape[1], -1, self.size)
            update = contract("tkgs,skh->tkgh", grouped, value, self.tf32).reshape(out.shape)
            return row_max, decay * total + weights.sum(-1, keepdims=True), decay * out + update

        initial = lowest, self.zeros(heads, 1), self.zeros(heads, head_size)
        row_max, total, out = map(self.by_token, self.sweep(visit, initial, self.left, self.right))
        no_keys = total == 0
        total = jnp.where(no_keys, 1, total)
        if self.value_scale is not None:
            out *= self.value_scale
        return out / total, jnp.where(no_keys, 0, row_max) + jnp.log(total)


def reference(operands: Arrays, **options: Any) -> Arrays:
    problem = _Problem(operands, **options)
    return problem.results(problem.attend()[0])


def backward(operands: Arrays, cotangents: Arrays, **options: Any) -> Arrays:
    problem = _Problem(operands, **options)
    out, lse = problem.attend()
    d_out = widen(cotangents["out"])
    delta = (d_out * out).sum(-1, keepdims=True)
    relative_bias = jax.tree.map(widen, problem.relative_bias)

    def gradients(queries: _Tile, keys: _Tile, argnums: tuple[int, ...]) -> Any:
        """What one pair of tiles adds to the gradients of (query, key, value, relative_bias)."""

        def surrogate(query: jax.Array, key: jax.Array, value: jax.Array, bias: Any) -> jax.Array:
            # Its gradient is attention's, given that lse and delta are held fixed.
            scores, visible = problem.scores(queries, keys, query, key, bias)
            weights = jnp.exp(jnp.where(visible, scores - queries.of(lse), -jnp.inf))
            grouped = queries.of(d_out).reshape(problem.size, value.shape[1], -1, value.shape[2])
            d_weights = contract("tkgh,skh->tkgs", grouped, value, problem.tf32)
            d_weights = problem.drop(queries, keys, d_weights.reshape(weights.shape))
            return (weights * (d_weights - queries.of(delta))).sum()

        tiles = queries.of(problem.query), keys.of(problem.key), keys.of(problem.value)
        return jax.grad(surrogate, argnums)(*map(widen, tiles), relative_bias)

    def add(carry: Carry, update: Carry) -> Carry:
        return jax.tree.map(jnp.add, carry, update)

    d_query, d_bias = problem.sweep(
        lambda tile, other, carry: add(carry, gradients(tile, other, (0, 3))),
        (problem.zeros(*problem.query.shape[1:]), jax.tree.map(jnp.zeros_like, relative_bias)),
        problem.left,
        problem.right,
    )
    d_key, d_value = problem.sweep(
        lambda tile, other, carry: add(carry, gradients(other, tile, (1, 2))),
        (problem.zeros(*problem.key.shape[1:]),) * 2,
        problem.right,
        problem.left,
    )
    d_qkv = tuple(
        problem.by_token(x).astype(problem.query.dtype) for x in (d_query, d_key, d_value)
    )
    inputs = {name: x for name, x in operands.items() if name in ("qkv", "query", "key", "value")}
    _, pull = jax.vjp(lambda inputs: split_qkv(inputs, problem.layout, problem.key_heads), inputs)
    (result,) = pull(d_qkv)
    if d_bias is not None:
        result["relative_bias"] = d_bias.sum(0).astype(operands["relative_bias"].dtype)
    return result
