"""What every form of attention shares: the layout of its input, its scale and its window."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.numerics import allows_tf32

# A side of a window that is wider than any sequence, and still safe to add to a position in int32.
UNLIMITED = 1 << 30

_AXIS_NAMES = {"B": "batch", "T": "tokens", "3": "3", "N": "heads", "H": "head_size"}


def axes(layout: str) -> str:
    """A layout's letters as a signature's axes."""
    return " ".join(["*", *(_AXIS_NAMES[letter] for letter in layout)])


def check_layout(op: str, layout: Any, letters: str) -> None:
    if not isinstance(layout, str) or sorted(layout) != sorted(letters) or layout[-1] != "H":
        raise ValueError(
            f"{op}: layout must be an order of the letters {letters!r} that ends in 'H', got "
            f"{layout!r}."
        )


def split_qkv(operands: Arrays, layout: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, keys and values as `[tokens, heads, head_size]`, behind any batch axis."""

    def ordered(name: str) -> jax.Array:
        return jnp.transpose(operands[name], [layout.index(x) for x in "3BTNH" if x in layout])

    query, key, value = ordered("qkv") if "3" in layout else map(ordered, ("query", "key", "value"))
    return query, key, value


def separate_operands(op: str, arrays: Any, key_tokens: str) -> dict[str, tuple[Any, str]]:
    """The operands for queries, keys and values that are three arrays."""
    query = checks.floating(op, "query", arrays[0])
    key = checks.matching(op, "key", arrays[1], "query", query)
    value = checks.matching(op, "value", arrays[2], "query", query)
    if min(query.ndim, key.ndim) >= 3:
        heads, key_heads = query.shape[-2], key.shape[-2]
        if key_heads == 0 or heads % key_heads:
            raise ValueError(
                f"{op}: the heads of key must divide the {heads} heads of query, got {key_heads}."
            )
    return {
        "query": (query, "* tokens heads head_size"),
        "key": (key, f"* {key_tokens} key_heads head_size"),
        "value": (value, f"* {key_tokens} key_heads head_size"),
    }


def static_options(
    op: str, query: jax.Array, scale: Any, is_causal: bool, local_window_size: Any
) -> dict[str, Any]:
    """The options that both attention primitives take."""
    left = right = UNLIMITED
    if local_window_size is not None:
        sides = local_window_size
        if isinstance(sides, numbers.Integral):
            sides = (sides, sides)
        if not isinstance(sides, list | tuple) or len(sides) != 2:
            raise TypeError(f"{op}: local_window_size must be an int or a pair, got {sides!r}.")
        left, right = (min(checks.count(op, "local_window_size", x), UNLIMITED) for x in sides)
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1)) if query.ndim else 1.0
    return {
        "scale": checks.number(op, "scale", scale),
        "window_left": left,
        "window_right": 0 if is_causal else right,
        "tf32": allows_tf32(),
    }


def in_window(distance: jax.Array, window_left: int, window_right: int) -> jax.Array:
    """Whether a query sees the key that lies `distance` tokens after it."""
    return (distance >= -window_left) & (distance <= window_right)
