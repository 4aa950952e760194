"""A whole encoder layer in one custom call.

It launches the kernels of the public ops, which define it. Being one call lets each kernel start
while the last one drains, and lets all of them stop at the token count that is on the device.

With 8-bit weights, each kernel emits the operand that the next weight takes: fp8 as it is, and
int8 rotated and with a scale for each token. The residual stream and attention stay in floats.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert._primitive import Arrays, Op, Site
from jax_fused_bert.ops import inputs, products
from jax_fused_bert.ops.attention.packed import attend_packed, length_hint
from jax_fused_bert.ops.dropout import seed_key
from jax_fused_bert.ops.gemm import linear
from jax_fused_bert.ops.layer_norm import layer_norm
from jax_fused_bert.ops.layers import AXES, Layers
from jax_fused_bert.ops.numerics import allows_tf32
from jax_fused_bert.ops.output import Output
from jax_fused_bert.quantization import FP8, INT8, Quantized


class Stream(NamedTuple):
    """What passes from layer to layer: `[..., tokens, width]`, also in 8 bits if weights are."""

    operand: Quantized | None
    x: jax.Array

    @classmethod
    def of(cls, result: Any) -> "Stream":
        """From what an op returns for `stream_form`."""
        return cls(*result) if isinstance(result, tuple) else cls(None, result)


def stream_form(weight: jax.Array | Quantized, dtype: np.dtype) -> Output:
    """The result of an op that ends in the stream, given the weight that comes next."""
    if not isinstance(weight, Quantized):
        return Output(dtype)
    scale = jnp.float32(1) if weight.dtype == FP8 else None
    return Output(dtype, weight.dtype, scale, weight.rotated, keep_floats=True)


DROPOUT_SITES = "probabilities", "attention_output", "output"


class LayerDropout(NamedTuple):
    """The rates of a layer's three dropouts, and their seeds, `[3, 2]`. The default is none."""

    rates: tuple[float, ...] = (0.0,) * len(DROPOUT_SITES)
    seeds: Any = None

    def at(self, site: str) -> dict[str, Any]:
        """An op's arguments for one of `DROPOUT_SITES`. Empty if its rate is 0."""
        if not (rate := self.rates[index := DROPOUT_SITES.index(site)]):
            return {}
        return {"dropout_rate": rate, "dropout_key": seed_key(self.seeds[index])}


def composed_layer(
    stream: Stream,
    cu_seqlens: jax.Array,
    p: Layers,
    *,
    heads: int,
    activation: str,
    epsilon: float,
    max_seqlen: int | None,
    length_limit: int = 0,
    relative_bias: jax.Array | None = None,
    dropout: LayerDropout | None = None,
) -> Stream:
    """A layer as public ops, from the parameters `p` of that layer alone.

    It defines `encoder_layer` and `encoder`, but computes the spare rows too.
    """
    *tokens, width = stream.x.shape
    dropout = dropout or LayerDropout()

    def feeding(weight: Any) -> dict[str, Any]:
        form = stream_form(weight, stream.x.dtype)
        return {"out_dtype": form.eight_bits, "out_scale": form.scale, "rotate": form.rotate}

    def project(a: Any, weight: Any, bias: Any, skip: Any, norm: Any, to: Any, site: str) -> Stream:
        options: dict[str, Any] = feeding(to) | {"residual": skip, "epsilon": epsilon}
        options["return_unquantized"] = isinstance(to, Quantized)
        if dropping := dropout.at(site):
            options |= dropping
            return Stream.of(layer_norm(linear(a, weight), norm[0], norm[1], bias=bias, **options))
        return Stream.of(linear(a, weight, bias, norm=norm, **options))

    s = stream
    qkv = linear(s.operand or s.x, p.qkv_weight, p.qkv_bias)
    context = attend_packed(
        qkv.reshape(*tokens, 3, heads, width // heads),
        cu_seqlens,
        max_seqlen=max_seqlen,
        length_limit=length_limit,
        relative_bias=relative_bias,
        out_dtype=p.out_weight.dtype,
        **dropout.at("probabilities"),
    ).reshape(*tokens, width)
    if isinstance(context, Quantized):
        terms = [context.values] * (p.out_weight.shape[0] // width)
        context = dataclasses.replace(context, values=jnp.concatenate(terms, -1))
    norm = p.attention_gamma, p.attention_beta
    s = project(context, p.out_weight, p.out_bias, s.x, norm, p.up_weight, "attention_output")
    options = feeding(p.down_weight)
    inner = linear(s.operand or s.x, p.up_weight, p.up_bias, activation=activation, **options)
    norm = p.output_gamma, p.output_beta
    return project(inner, p.down_weight, p.down_bias, s.x, norm, p.qkv_weight, "output")


def _reference(
    operands: Arrays, *, index: int, zero_spare_rows: bool, tf32: bool, **options: Any
) -> Arrays:
    del zero_spare_rows  # The reference always does.
    x, cu_seqlens = operands["x"], operands["cu_seqlens"]
    real = jnp.arange(x.shape[0]) < cu_seqlens[-1]

    def real_rows(array: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(real, range(1, array.ndim)), array, 0)

    def quantized(values: jax.Array, scale: Any, axis: int = -1) -> Quantized:
        return Quantized(values, scale, x.dtype, axis, rotated=values.dtype == INT8)

    def parameter(name: str) -> Any:
        if (scale := operands.get(f"{name}_scale")) is None:
            return operands[name][index]
        return quantized(operands[name][index], scale[index], axis=-2)

    p = Layers._make(map(parameter, Layers._fields))
    s = Stream(None, real_rows(x))
    if "operand" in operands:
        scale = real_rows(operands["operand_scale"]) if "operand_scale" in operands else 1.0
        s = s._replace(operand=quantized(real_rows(operands["operand"]), scale))
    with jax.default_matmul_precision("default" if tf32 else "highest"):
        s = composed_layer(s, cu_seqlens, p, relative_bias=operands.get("relative_bias"), **options)
    results = {"out": real_rows(s.x)}
    if s.operand is not None:
        results |= {"next_operand": s.operand.values, "next_operand_scale": s.operand.scale}
    return results


def _for_xla(site: Site, **_: Any) -> dict[str, Any] | None:
    return {} if "operand" not in site.operands and products.is_composed(site.out) else None


_encoder_layer = Op("encoder_layer", _reference, for_xla=_for_xla)


def encoder_layer(
    stream: Stream,
    cu_seqlens: jax.Array,
    layers: Layers,
    index: int,
    *,
    heads: int,
    activation: str,
    epsilon: float,
    max_seqlen: int | None = None,
    length_limit: int = 0,
    relative_bias: jax.Array | None = None,
    zero_spare_rows: bool = True,
) -> Stream:
    """Runs layer `index` of a post-norm encoder on packed tokens.

    Args:
      stream: The input. Its spare rows, after the last sequence, may hold anything.
      cu_seqlens: int32 `[..., sequences + 1]`.
      layers: The weights in the dtype of the stream or from `Layers.quantize`, and the vectors in
        any floating-point dtype.
      index: Which layer of `layers`. Its parameters are read in place.
      heads: The number of attention heads.
      activation: As in `linear`.
      epsilon: Added to the norms' variances.
      max_seqlen: As in `packed_attention`, as is `relative_bias`.
      length_limit: As in `attend_packed`.
      zero_spare_rows: If false, the result's spare rows are unspecified and cost nothing. Those of
        an 8-bit operand always are.

    Returns:
      The next layer's input. After the last layer it has no 8-bit operand.
    """
    operand, rows = stream.operand, "* tokens width"
    operands: inputs.Operands = {"x": (stream.x, rows), "cu_seqlens": (cu_seqlens, "* offsets")}
    for name, array in layers._asdict().items():
        axes = AXES[name]
        if isinstance(array, Quantized):
            array, axes = inputs.checked(_encoder_layer.name, name, array), axes[::-1]
        operands |= inputs.by_row(name, array, " ".join(["layers", *axes]))
    operands["relative_bias"] = relative_bias, "heads distances"
    results: dict[str, tuple[Any, str]] = {"out": (stream.x.dtype, rows)}
    if operand is not None:
        scaled = operand.dtype == INT8
        operands["operand"] = operand.values, rows
        operands["operand_scale"] = operand.scale if scaled else None, "* tokens"
        if index + 1 < len(layers.qkv_bias):
            results["next_operand"] = operand.dtype, rows
            results["next_operand_scale"] = jnp.float32 if scaled else None, "* tokens"
    found = _encoder_layer(
        operands,
        results,
        index=index,
        heads=heads,
        activation=activation,
        epsilon=float(epsilon),
        max_seqlen=length_hint(_encoder_layer.name, max_seqlen),
        length_limit=length_limit,
        zero_spare_rows=zero_spare_rows,
        tf32=allows_tf32(),
    )
    if operand is None or "next_operand" not in found:
        return Stream(None, found["out"])
    scale = found.get("next_operand_scale", operand.scale)
    following = Quantized(found["next_operand"], scale, stream.x.dtype, rotated=operand.rotated)
    return Stream(following, found["out"])
