"""A whole encoder layer in one custom call.

It launches the kernels of the public ops, which define it. Being one call lets each kernel start
while the last one drains, and lets all of them stop at the token count that is on the device.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops.attention.packed import length_hint, packed_attention
from jax_fused_bert.ops.gemm import linear
from jax_fused_bert.ops.numerics import allows_tf32


class Layers(NamedTuple):
    """The parameters of all layers, stacked: few arrays make a jitted call cheap to dispatch.

    Weights are `[layers, in, out]` and the rest `[layers, out]`. The columns of `qkv_weight` are
    in the order `[3, heads, head_size]`.
    """

    qkv_weight: jax.Array
    qkv_bias: jax.Array
    out_weight: jax.Array
    out_bias: jax.Array
    attention_gamma: jax.Array
    attention_beta: jax.Array
    up_weight: jax.Array
    up_bias: jax.Array
    down_weight: jax.Array
    down_bias: jax.Array
    output_gamma: jax.Array
    output_beta: jax.Array


_AXES = dict.fromkeys(Layers._fields, "layers width") | {
    "qkv_weight": "layers width qkv_width",
    "qkv_bias": "layers qkv_width",
    "out_weight": "layers width width",
    "up_weight": "layers width inner",
    "up_bias": "layers inner",
    "down_weight": "layers inner width",
}


def _reference(
    operands: Arrays,
    *,
    index: int,
    heads: int,
    activation: str,
    epsilon: float,
    max_seqlen: int,
    zero_spare_rows: bool,
    tf32: bool,
) -> Arrays:
    del zero_spare_rows  # The reference always does.
    p = Layers(*(operands[name][index] for name in Layers._fields))
    x, cu_seqlens = operands["x"], operands["cu_seqlens"]
    tokens, width = x.shape
    real = (jnp.arange(tokens) < cu_seqlens[-1])[:, None]
    x = jnp.where(real, x, 0)
    with jax.default_matmul_precision("default" if tf32 else "highest"):
        qkv = linear(x, p.qkv_weight, p.qkv_bias).reshape(tokens, 3, heads, width // heads)
        context = packed_attention(qkv, cu_seqlens, max_seqlen=max_seqlen).reshape(tokens, width)
        norm = p.attention_gamma, p.attention_beta
        x = linear(context, p.out_weight, p.out_bias, residual=x, norm=norm, epsilon=epsilon)
        inner = linear(x, p.up_weight, p.up_bias, activation=activation)
        norm = p.output_gamma, p.output_beta
        x = linear(inner, p.down_weight, p.down_bias, residual=x, norm=norm, epsilon=epsilon)
    return {"out": jnp.where(real, x, 0)}


_encoder_layer = Op("encoder_layer", _reference)


def encoder_layer(
    x: jax.Array,
    cu_seqlens: jax.Array,
    layers: Layers,
    index: int,
    *,
    heads: int,
    activation: str,
    epsilon: float,
    max_seqlen: int | None = None,
    zero_spare_rows: bool = True,
) -> jax.Array:
    """Runs layer `index` of a post-norm encoder on packed tokens.

    Args:
      x: `[..., tokens, width]`. Its spare rows, after the last sequence, may hold anything.
      cu_seqlens: int32 `[..., sequences + 1]`.
      layers: The weights in the dtype of `x`, and the vectors in any floating-point dtype.
      index: Which layer of `layers`. Its parameters are read in place.
      heads: The number of attention heads.
      activation: As in `linear`.
      epsilon: Added to the norms' variances.
      max_seqlen: As in `packed_attention`.
      zero_spare_rows: If false, the result's spare rows are unspecified and cost nothing.

    Returns:
      `[..., tokens, width]`.
    """
    return _encoder_layer(
        {"x": (x, "* tokens width"), "cu_seqlens": (cu_seqlens, "* offsets")}
        | {name: (array, _AXES[name]) for name, array in layers._asdict().items()},
        {"out": (x.dtype, "* tokens width")},
        index=index,
        heads=heads,
        activation=activation,
        epsilon=float(epsilon),
        max_seqlen=length_hint(_encoder_layer.name, max_seqlen),
        zero_spare_rows=zero_spare_rows,
        tf32=allows_tf32(),
    )["out"]
