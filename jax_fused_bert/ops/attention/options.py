"""What every form of attention shares: its layout, its result, its scale and its window."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.interleaving import SLAB
from jax_fused_bert.ops.numerics import allows_tf32
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.quantization import FP8, Quantized

# A window extent that is longer than any sequence, and still safe to add to a position in int32.
UNLIMITED = 1 << 30

# TensorRT's interleaved layout, in which a head is C slabs of H = 32 channels.
INTERLEAVED = "3NCTH"

ACTIVATIONS = "qkv", "query", "key", "value"

_AXIS_NAMES = {"B": "batch", "T": "tokens", "3": "3", "C": "slabs", "H": "head_size"}


def axes(layout: str, heads: str = "heads") -> str:
    """A layout's letters as a signature's axes."""
    names = _AXIS_NAMES | {"N": heads} | ({"H": str(SLAB)} if "C" in layout else {})
    return " ".join(["*", *(names[letter] for letter in layout)])


def check_layout(op: str, layout: Any, letters: str, qkv: Any) -> None:
    if layout == "interleaved":
        if not isinstance(qkv, Quantized):
            raise ValueError(f"{op}: the interleaved layout needs qkv as one Quantized array.")
    elif not isinstance(layout, str) or sorted(layout) != sorted(letters) or layout[-1] != "H":
        raise ValueError(
            f"{op}: layout must be an order of the letters {letters!r} that ends in 'H', or "
            f"'interleaved', got {layout!r}."
        )


def checked(op: str, name: str, value: Any) -> inputs.Input:
    value = inputs.checked(op, name, value)
    if value.dtype == FP8:
        raise TypeError(f"{op}: {name} must be int8 if it is Quantized, got {value.dtype}.")
    return value


def output(
    op: str, value: inputs.Input, out_dtype: DTypeLike | None, out_scale: ArrayLike | None
) -> Output:
    """The result's dtype and scale. Heads are computed apart, so the scale must be static."""
    form = Output.parse(op, value, out_dtype, out_scale)
    if form.eight_bits is None or form.scale is not None:
        return form
    if form.eight_bits == FP8:
        return form._replace(scale=jnp.float32(1))
    if not isinstance(value, Quantized) or value.scale.ndim:
        raise ValueError(f"{op}: an int8 result needs out_scale.")
    return form._replace(scale=value.scale)  # A mean of the values cannot exceed them.


def saves(output: Output, layout: str, heads: str = "heads") -> dict[str, Any]:
    """For the backward handler: the result, and each row's largest score and sum of weights."""
    statistics = axes("BTN" if "B" in layout else "TN", heads) + " 2"
    return output.results(axes(layout, heads)) | {"statistics": (jnp.float32, statistics)}


def separate_operands(
    op: str, arrays: Any, key_tokens: str
) -> tuple[inputs.Operands, list[inputs.Input]]:
    """The operands for queries, keys and values that are three arrays, and those arrays."""
    query = checked(op, "query", arrays[0])
    key = inputs.matching(op, "key", arrays[1], "query", query)
    value = inputs.matching(op, "value", arrays[2], "query", query)
    if min(query.ndim, key.ndim) >= 3:
        heads, key_heads = query.shape[-2], key.shape[-2]
        if key_heads == 0 or heads % key_heads:
            raise ValueError(
                f"{op}: the heads of key must divide the {heads} heads of query, got {key_heads}."
            )
    return {
        **inputs.by_group(op, "query", query, "* tokens heads head_size"),
        **inputs.by_group(op, "key", key, f"* {key_tokens} key_heads head_size"),
        **inputs.by_group(op, "value", value, f"* {key_tokens} key_heads head_size"),
    }, [query, key, value]


def static_options(
    op: str, query: inputs.Input, layout: str, scale: Any, is_causal: bool, local_window_size: Any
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
        sizes = dict(zip(layout[::-1], query.shape[::-1], strict=False))
        scale = 1 / math.sqrt(max(sizes.get("C", 1) * sizes.get("H", 1), 1))
    return {
        "layout": layout,
        "scale": checks.number(op, "scale", scale),
        "window_left": left,
        "window_right": 0 if is_causal else right,
        "tf32": allows_tf32(),
    }
