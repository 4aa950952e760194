"""Dropout whose mask is a pure function of a key and of each element's position.

One Philox4x32-7 draw decides 8 elements, by 16 bits each. Its counter is their position, so a
backward pass, a shard or a tile can draw its own part of the mask again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert._primitive import NUMBER, Arrays, numbering
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.quantization import Quantized

# Seven rounds are the fewest that pass BigCrush (Salmon et al., "Parallel random numbers", 2011).
_ROUNDS = 7
_MULTIPLIERS = np.uint32(0xD2511F53), np.uint32(0xCD9E8D57)
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)

# Attention's mask is drawn in squares of this many queries and keys.
SQUARE = 16


def _high_word(x: jax.Array, y: np.uint32) -> jax.Array:
    """The high 32 bits of `x * y`. XLA fails to compile `lax.mulhi` in a sharded program."""
    x_high, x_low, y_high, y_low = x >> 16, x & 0xFFFF, y >> np.uint32(16), y & np.uint32(0xFFFF)
    first = x_high * y_low + (x_low * y_low >> 16)
    second = x_low * y_high + (first & 0xFFFF)
    return x_high * y_high + (first >> 16) + (second >> 16)


@jax.jit
def philox(counter: tuple[Any, ...], key: tuple[Any, ...]) -> tuple[jax.Array, ...]:
    """Four random uint32 words from four of a counter and two of a key, which all broadcast."""
    words = (jnp.asarray(x).astype(jnp.uint32) for x in (*counter, *key))
    a, b, c, d, first, second = words
    for _ in range(_ROUNDS):
        high_a, high_c = _high_word(a, _MULTIPLIERS[0]), _high_word(c, _MULTIPLIERS[1])
        a, b, c, d = (
            high_c ^ b ^ first,
            c * _MULTIPLIERS[1],
            high_a ^ d ^ second,
            a * _MULTIPLIERS[0],
        )
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return tuple(jnp.broadcast_arrays(a, b, c, d))


def _counters(row: tuple[Any, ...], first: Any, draws: int) -> tuple[jax.Array, ...]:
    """`[..., draws]` of counters, for integers that identify a row and broadcast to `[...]`."""
    names = jnp.broadcast_arrays(*(jnp.asarray(x).astype(jnp.uint32) for x in row))
    shape = (*names[0].shape, draws)
    column = first + jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return column, *(x[..., None] for x in names)


def _kept(words: Any, rate: float) -> jax.Array:
    """Whether to keep each element, on a new last axis: one for each half of each word."""
    halves = jnp.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], -1)
    return halves >= round(rate * 2**16)


def draw_rows(seed: jax.Array, rate: float, numbers: Any, width: int) -> jax.Array:
    """`[..., width]`: the keep mask of the rows with these numbers. A draw covers 8 columns."""
    draws = -(-width // 8)
    kept = _kept(philox(_counters((numbers, 0, 0), 0, draws), tuple(seed)), rate)
    return kept.reshape(*kept.shape[:-2], 8 * draws)[..., :width]


def draw_scores(
    seed: jax.Array, rate: float, row: tuple[Any, Any, Any, Any], keys: int, first_key: Any = 0
) -> jax.Array:
    """`[..., keys]`: which probabilities are kept, from `first_key`, a multiple of `SQUARE`.

    A row is identified by its sequence's first token, its query's position, its head and its
    group's number, which broadcast to `[...]`. A draw covers one thread's MMA fragment of a square:
    queries `i` and `i + 8`, by keys `2j`, `2j + 1`, `2j + 8` and `2j + 9`.
    """
    origin, query, head, number = row
    squares = -(-keys // SQUARE)
    counters = _counters((origin + (query & ~8), head, number), first_key // 4, 4 * squares)
    words = philox(counters, tuple(seed))
    lower = jnp.broadcast_to(jnp.asarray(query & 8 != 0)[..., None], words[0].shape)
    leading = lower.shape[:-1]
    halves = [_kept([jnp.where(lower, words[i + 1], words[i])], rate) for i in (0, 2)]
    kept = jnp.concatenate([x.reshape(*leading, squares, 8) for x in halves], -1)
    return kept.reshape(*leading, squares * SQUARE)[..., :keys]


def drop(x: jax.Array, kept: jax.Array, rate: float) -> jax.Array:
    """Zeros what is not kept, NaN too, and scales the rest so that the mean stays."""
    return jnp.where(kept, x * (1 / (1 - rate) if rate < 1 else 0), 0)


def drop_rows(x: jax.Array, operands: Arrays, rate: float) -> jax.Array:
    """In a reference, `[..., width]` after the dropout that its operands ask for, if any."""
    if "dropout_mask" in operands:
        return drop(x, operands["dropout_mask"], rate)
    if "dropout_seed" in operands:
        kept = draw_rows(operands["dropout_seed"], rate, operands[NUMBER], x.shape[-1])
        return drop(x, kept, rate)
    return x


def checked_key(op: str, name: str, key: Any) -> jax.Array:
    """One typed or raw PRNG key, as a typed one."""
    try:
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        result = key if typed else jax.random.wrap_key_data(key)
    except (AttributeError, TypeError):
        raise TypeError(f"{op}: {name} must be a key from jax.random.key, got {key!r}.") from None
    if result.shape:
        raise ValueError(
            f"{op}: {name} must be one key, got {result.shape}. Use jax.vmap for more."
        )
    return result


@jax.jit
def _seed(key: jax.Array) -> jax.Array:
    """Two words from a key's data. Not `random.bits`: under vmap, rbg uses only the first key."""
    data = jax.random.key_data(key).ravel()
    if len(data) == 2:
        return data
    words = list(data)
    seed: Any = (0, 0)
    for start in range(0, len(words), 4):
        seed = philox((*words[start:], 0, 0, 0)[:4], seed)[:2]
    return jnp.stack(seed)


def split_keys(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Independent keys, whose data are the seeds of their masks whatever kind `key` is."""
    seeds = jnp.stack(philox((numbering(shape), 0, 0, 0), tuple(_seed(key)))[:2], -1)
    return jax.random.wrap_key_data(seeds, impl="threefry2x32")


class Dropout(NamedTuple):
    """What a call asks for: a mask that is drawn from a seed, or one that is given, or neither."""

    rate: float = 0.0
    seed: jax.Array | None = None
    mask: jax.Array | None = None

    @classmethod
    def parse(
        cls, op: str, x: inputs.Input, output: Output, rate: Any, key: Any, mask: Any = None
    ) -> "Dropout":
        """Checks the arguments of a call with the input `x` and the result `output`."""
        rate = checks.probability(op, "dropout_rate", rate)
        if mask is None and rate == 0:
            return cls()
        if isinstance(x, Quantized) or output.eight_bits is not None:
            raise ValueError(f"{op}: there is no dropout in 8 bits, which are for inference.")
        if mask is not None:
            if key is not None:
                raise ValueError(f"{op}: pass dropout_key or dropout_mask, not both.")
            if (mask := checks.array(op, "dropout_mask", mask)).dtype != jnp.bool_:
                raise TypeError(
                    f"{op}: dropout_mask must be booleans, true where kept, got {mask.dtype}."
                )
            return cls(rate, mask=mask)
        if key is None:
            raise ValueError(
                f"{op}: a dropout_rate of {rate} needs a dropout_key. Without dropout, pass 0."
            )
        return cls(rate, _seed(checked_key(op, "dropout_key", key)))

    @property
    def is_on(self) -> bool:
        return self.seed is not None or self.mask is not None

    def operands(self, rows: str = "...") -> inputs.Operands:
        return {"dropout_seed": (self.seed, "2"), "dropout_mask": (self.mask, f"{rows} width")}

    def options(self, numbered: str) -> dict[str, Any]:
        """The op's static options. `numbered` names the axes along which masks differ."""
        if not self.is_on:
            return {}
        return {"dropout_rate": self.rate, "numbered": "" if self.seed is None else numbered}

    def row_mask(self, shape: tuple[int, ...]) -> jax.Array:
        """The mask that an op on rows applies to `[..., width]`."""
        if self.seed is None:
            return jnp.broadcast_to(True if self.mask is None else self.mask, shape)
        return draw_rows(self.seed, self.rate, numbering(shape[:-1]), shape[-1])


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Dropout on its own, where no op has it fused. Without a key it does nothing."""
    if key is None or rate == 0:
        return x
    return drop(x, Dropout(rate, _seed(key)).row_mask(x.shape), rate)
