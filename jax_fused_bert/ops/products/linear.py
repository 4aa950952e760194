"""A dense layer, with its activation, residual and norm."""

import math
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.layer_norm import layer_norm
from jax_fused_bert.ops.numerics import ACTIVATIONS, allows_tf32
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.products import reference, routes
from jax_fused_bert.ops.quantization import Quantized

_linear = Op(
    "linear",
    reference.linear,
    backward_handler=True,
    xla=routes.linear,
    activations=["x", "x_scale", "residual"],
)


def linear(
    x: ArrayLike | Quantized,
    weight: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    norm: tuple[ArrayLike, ArrayLike] | None = None,
    epsilon: float = 1e-12,
    token_count: ArrayLike | None = None,
    zero_spare_rows: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_sum: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    rotate: bool = False,
    return_unquantized: bool = False,
) -> Any:
    """Computes `norm(dropout(activation(x @ weight + bias)) + residual)`, with sums of 32 bits.

    Args:
      x: `[..., in]`, which may be `Quantized`. In float32 and fp8, the product follows
        `jax.default_matmul_precision`.
      weight: `[in, out]`, in the dtype of `x`. In 8 bits, quantise it with `axis=0`.
      bias: `[out]`, in any floating-point dtype.
      activation: "gelu" (the exact form), "gelu_tanh", "relu", "silu", "tanh" or None.
      residual: `[..., out]`, in the dtype of `x`, or any floating-point one if that has 8 bits.
      norm: The layer norm's `(gamma, beta)`, each `[out]`, in any floating-point dtype.
      epsilon: Added to the norm's variance.
      token_count: As in `layer_norm`, as is `zero_spare_rows`. Only a single count saves time.
      dropout_rate: As in `layer_norm`, as are `dropout_key` and `return_sum`. They need a `norm`,
        which then takes a kernel of its own.
      out_dtype: As in `layer_norm`, as are `out_scale`, `rotate` and `return_unquantized`.

    Returns:
      `[..., out]`, or a tuple as in `layer_norm`.

    Example:
      >>> h = fb.linear(x, up, up_bias, activation="gelu")
      >>> y = fb.linear(h, down, down_bias, residual=x, norm=(gamma, beta))
    """
    op = _linear.name
    if norm is not None and (not isinstance(norm, list | tuple) or len(norm) != 2):
        raise TypeError(f"{op}: norm must be a pair (gamma, beta), got {norm!r}.")
    if checks.probability(op, "dropout_rate", dropout_rate) or return_sum:
        if norm is None:
            raise ValueError(f"{op}: dropout_rate and return_sum need a norm.")
        # The norm adds the bias where it can, which spares that a rounding.
        early, late = (bias, None) if activation else (None, bias)
        dtype = getattr(residual, "dtype", None) if isinstance(x, Quantized) else None
        return layer_norm(
            linear(
                x, weight, early, activation=activation, token_count=token_count, out_dtype=dtype
            ),
            norm[0],
            norm[1],
            bias=late,
            residual=residual,
            epsilon=epsilon,
            token_count=token_count,
            zero_spare_rows=zero_spare_rows,
            dropout_rate=dropout_rate,
            dropout_key=dropout_key,
            return_sum=return_sum,
            out_dtype=out_dtype,
            out_scale=out_scale,
            rotate=rotate,
            return_unquantized=return_unquantized,
        )
    x = inputs.checked(op, "x", x)
    weight, weight_axes = inputs.matching(op, "weight", weight, "x", x), "in out"
    if isinstance(x, Quantized) and isinstance(weight, Quantized):
        if weight.ndim != 2 or weight.shape[0] != x.shape[-1]:
            raise ValueError(
                f"{op}: weight must have shape [in={x.shape[-1]}, out], got {weight.shape}."
            )
        x, weight = inputs.summed_axis_last(op, ("x", "weight"), x, weight, (-1, -2))
        weight_axes = "out in"
    checks.choice(op, "activation", activation, [None, *ACTIVATIONS])
    output = Output.parse(op, x, out_dtype, out_scale, rotate, return_unquantized)
    gamma = beta = None
    if norm is not None:
        gamma, beta = checks.floating(op, "gamma", norm[0]), checks.floating(op, "beta", norm[1])
    units = {}
    # A norm would count the padding, and a plain product is left to XLA, which pads for itself.
    is_fused = activation or residual is not None or isinstance(x, Quantized) or output.eight_bits
    if is_fused and norm is None and x.ndim and weight.ndim:
        product = routes.Product(math.prod(x.shape[:-1]), x.shape[-1], weight.shape[-1], x.dtype)
        units = product.units(output)
    rows, count = inputs.rows(op, token_count, x.shape[:-1])
    results = output.call(
        _linear,
        {
            **inputs.by_row("x", x, f"{rows} in"),
            **inputs.by_row("weight", weight, weight_axes),
            "bias": (checks.optional_floating(op, "bias", bias), "out"),
            "residual": (inputs.addend(op, "residual", residual, "x", x), f"{rows} out"),
            "gamma": (gamma, "out"),
            "beta": (beta, "out"),
            **count,
        },
        f"{rows} out",
        saves={
            "derivatives": (x.dtype if activation else None, f"{rows} out"),
            "activated": (x.dtype if norm else None, f"{rows} out"),
        },
        units=units,
        activation=activation or "none",
        epsilon=checks.number(op, "epsilon", epsilon, minimum=0),
        tf32=allows_tf32(),
        **output.zeroing(op, zero_spare_rows),
    )
    return output.wrap(results)
