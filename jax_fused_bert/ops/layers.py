"""The stacked parameters of an encoder's layers, their axes, and their 8-bit form."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.ops.quantize import quantize
from jax_fused_bert.quantization import FP8, INT8, Quantized, dequantize

# Rounding the output projection to fp8 is most of MiniLM's error in int8, above all on long texts.
# A second term, after the first along `in`, removes it. That is cheap where the product is short.
_WIDEST_WITH_TWO_TERMS = 512


class Layers(NamedTuple):
    """The parameters of all layers, stacked: few arrays make a jitted call cheap to dispatch.

    Weights are `[layers, in, out]` and the rest `[layers, out]`. The columns of `qkv_weight` are
    in the order `[3, heads, head_size]`.
    """

    qkv_weight: jax.Array | Quantized
    qkv_bias: jax.Array
    out_weight: jax.Array | Quantized
    out_bias: jax.Array
    attention_gamma: jax.Array
    attention_beta: jax.Array
    up_weight: jax.Array | Quantized
    up_bias: jax.Array
    down_weight: jax.Array | Quantized
    down_bias: jax.Array
    output_gamma: jax.Array
    output_beta: jax.Array

    def quantize(self, dtype: np.dtype) -> "Layers":
        """With weights in 8 bits, and a scale for each of their columns."""
        rounded: dict[str, Any] = {
            name: quantize(getattr(self, name), dtype, axis=-2, rotate=dtype == INT8)
            for name in WEIGHTS
            if name != "out_weight"
        }
        # Attention never sees a whole token, so it cannot find the scale that int8 needs.
        weight = dequantize(self.out_weight, jnp.float32)
        out = quantize(weight, FP8, axis=-2)
        if out.shape[-1] <= _WIDEST_WITH_TWO_TERMS:
            error = weight - dequantize(out)
            second = quantize(error, FP8, axis=-2, scale=out.scale)
            out = dataclasses.replace(out, values=jnp.concatenate([out.values, second.values], -1))
        return self._replace(out_weight=out, **rounded)


WEIGHTS = tuple(name for name in Layers._fields if name.endswith("weight"))

# The axes of each parameter, after that of the layers.
AXES = dict.fromkeys(Layers._fields, ("width",)) | {
    "qkv_weight": ("width", "qkv_width"),
    "qkv_bias": ("qkv_width",),
    "out_weight": ("attended", "width"),
    "up_weight": ("width", "inner"),
    "up_bias": ("inner",),
    "down_weight": ("inner", "width"),
}
