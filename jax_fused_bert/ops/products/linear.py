"""A dense layer, with its activation, gate, residual and norm."""

import math
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Op, require_unsharded
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.layer_norm import layer_norm, norm_options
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
    gated: bool = False,
    residual: ArrayLike | None = None,
    norm: tuple[ArrayLike, ArrayLike | None] | None = None,
    norm_type: str = "layer",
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
      gated: Whether the activation of the first half of the columns multiplies the second half, as
        in SwiGLU and GeGLU. Then `weight` and `bias` have `2 * out` columns.
      residual: `[..., out]`, in the dtype of `x`, or any floating-point one if that has 8 bits.
      norm: The norm's `(gamma, beta)`, each `[out]`, in any floating-point dtype. Beta may be None.
      norm_type: As in `layer_norm`, as is `epsilon`.
      token_count: As in `layer_norm`, as is `zero_spare_rows`. Only a single count saves time.
      dropout_rate: As in `layer_norm`, as is `dropout_key`. It needs a `norm`, which then takes a
        kernel of its own.
      return_sum: Whether to return the input of the `norm` too, in the dtype of any `residual`. A
        pre-norm block carries that on as its next residual.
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
    drops = checks.probability(op, "dropout_rate", dropout_rate)
    if norm is None and (drops or return_sum):
        raise ValueError(f"{op}: dropout_rate and return_sum need a norm.")
    options = norm_options(op, norm_type, epsilon)
    if norm is None and norm_type != "layer":
        raise ValueError(f"{op}: norm_type needs a norm.")
    x = inputs.checked(op, "x", x)
    weight, weight_axes = inputs.matching(op, "weight", weight, "x", x), "in out"
    if norm is not None and (drops or routes.splits_off_norm(x, weight)):
        # The norm adds the bias where it can, which spares that a rounding.
        early, late = (bias, None) if activation or gated else (None, bias)
        dtype = getattr(residual, "dtype", None) if isinstance(x, Quantized) else None
        return layer_norm(
            linear(
                x,
                weight,
                early,
                activation=activation,
                gated=gated,
                token_count=token_count,
                out_dtype=dtype,
            ),
            norm[0],
            norm[1],
            bias=late,
            residual=residual,
            norm_type=norm_type,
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
        gamma = checks.floating(op, "gamma", norm[0])
        beta = checks.optional_floating(op, "beta", norm[1])
    parameters = inputs.by_row("weight", weight, weight_axes)
    parameters["bias"] = checks.optional_floating(op, "bias", bias), "out"
    if gated:
        parameters, options["gated"] = _in_halves(parameters, weight.shape), True
    is_activated = activation or gated
    units = {}
    # A norm would count the padding, and a plain product is left to XLA, which pads for itself.
    is_fused = is_activated or residual is not None or isinstance(x, Quantized) or output.eight_bits
    if is_fused and norm is None and x.ndim and weight.ndim:
        width = weight.shape[-1] // (2 if gated else 1)
        product = routes.Product(math.prod(x.shape[:-1]), x.shape[-1], width, x.dtype)
        units = product.units(output)
    rows, count = inputs.rows(op, token_count, x.shape[:-1])
    added = inputs.addend(op, "residual", residual, "x", x)
    sum_dtype = inputs.float_dtype(x if added is None else added)
    results = output.call(
        _linear,
        {
            **inputs.by_row("x", x, f"{rows} in"),
            **parameters,
            "residual": (added, f"{rows} out"),
            "gamma": (gamma, "out"),
            "beta": (beta, "out"),
            **count,
        },
        f"{rows} out",
        {"sum": (sum_dtype if return_sum else None, f"{rows} out")},
        saves={
            "derivatives": (
                x.dtype if is_activated else None,
                f"{rows} 2 out" if gated else f"{rows} out",
            ),
            # The norm's gradient needs its input, which a plain product's sum already is.
            "sum" if return_sum and not is_activated else "activated": (
                x.dtype if norm else None,
                f"{rows} out",
            ),
        },
        units=units,
        activation=activation or "none",
        **options,
        tf32=allows_tf32(),
        **output.zeroing(op, zero_spare_rows),
    )
    return output.wrap(results, *([results["sum"]] if return_sum else []))


def _in_halves(parameters: inputs.Operands, weight: tuple[int, ...]) -> inputs.Operands:
    """Makes the columns of a gated layer's parameters two axes, so each half can be padded."""
    start = f"{_linear.name}: with gated=True,"
    if len(weight) != 2 or weight[1] % 2:
        raise ValueError(f"{start} weight must have shape [in, 2 * out], got {weight}.")
    if (bias := parameters["bias"][0]) is not None and bias.shape != weight[1:]:
        raise ValueError(f"{start} bias must have shape [2 * out={weight[1]}], got {bias.shape}.")

    def split(name: str, x: Any, axes: str) -> tuple[Any, str]:
        if x is None or not axes:
            return x, axes
        require_unsharded(_linear.name, name, axes.split(), jax.typeof(x))
        at = axes.split().index("out")
        shape = *x.shape[:at], 2, weight[1] // 2, *x.shape[at + 1 :]
        return x.reshape(shape), axes.replace("out", "2 out")

    return {name: split(name, *operand) for name, operand in parameters.items()}
