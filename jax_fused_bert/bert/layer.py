"""An encoder layer on packed tokens, for inference, 8 bits and training. It has only public ops."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert.bert.parameters import Layers
from jax_fused_bert.bert.recipe import Format, Recipe
from jax_fused_bert.bert.spec import LayerSpec
from jax_fused_bert.ops.attention.packed import packed_attention
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.products.mlp import mlp
from jax_fused_bert.ops.quantization import Quantized


class Stream(NamedTuple):
    """The next branch's input and its residual, each `[..., tokens, width]`."""

    x: jax.Array | Quantized
    residual: jax.Array

    @classmethod
    def of(cls, result: Any) -> "Stream":
        return cls(*result) if isinstance(result, tuple) else cls(result, result)


# Jitted, so that layers with the same description are traced once.
@functools.partial(
    jax.jit, static_argnames=("spec", "result", "zero_spare_rows", "max_seqlen", "length_limit")
)
def layer(
    stream: Stream,
    p: Layers,
    cu_seqlens: jax.Array,
    relative_bias: jax.Array | None = None,
    keys: jax.Array | None = None,
    *,
    spec: LayerSpec,
    result: Format,
    zero_spare_rows: bool = False,
    **lengths: Any,
) -> Stream:
    """Rows after the last sequence cost nothing, and are unspecified unless they are to be zero.

    Args:
      p: The parameters of this layer alone.
      keys: One for each of the spec's dropout rates, or None for no dropout.
      result: The format that the next layer takes.
      **lengths: `max_seqlen` and `length_limit`, as in `packed_attention`.
    """
    recipe, count = Recipe.of(p), cu_seqlens[..., -1]

    def dropout(site: int) -> dict[str, Any]:
        return (
            {}
            if keys is None
            else {"dropout_rate": spec.dropout_rates[site], "dropout_key": keys[site]}
        )

    def add_and_norm(norm: Any, site: int, to: Format) -> dict[str, Any]:
        is_quantized = to.dtype is not None
        also = {"return_sum": True} if spec.pre_norm else {"return_unquantized": is_quantized}
        options = {"residual": stream.residual, "norm": norm, "epsilon": spec.epsilon}
        return options | {"token_count": count} | dropout(site) | to.as_result | also

    qkv = linear(stream.x, p.qkv_weight, p.qkv_bias, token_count=count)
    attended = packed_attention(
        _split_heads(qkv, spec),
        cu_seqlens,
        scale=spec.scale,
        is_causal=spec.is_causal,
        local_window_size=spec.window,
        relative_bias=relative_bias,
        out_dtype=recipe.out.dtype,
        **dropout(0) | lengths,
    )
    attended = _join_heads(attended, recipe.out_terms(spec.width))
    ending = add_and_norm((p.attention_gamma, p.attention_beta), 1, recipe.up)
    stream = Stream.of(linear(attended, p.out_weight, p.out_bias, **ending))

    parameters = p.up_weight, p.down_weight, p.up_bias, p.down_bias
    inner: dict[str, Any] = {"activation": spec.activation, "inner_scale": recipe.down.scale}
    ending = add_and_norm((p.output_gamma, p.output_beta), 2, result)
    return Stream.of(mlp(stream.x, *parameters, **inner | ending, zero_spare_rows=zero_spare_rows))


def _split_heads(qkv: jax.Array, spec: LayerSpec) -> Any:
    *tokens, _ = qkv.shape
    if spec.key_heads == spec.heads:
        return qkv.reshape(*tokens, 3, spec.heads, spec.head_size)
    parts = zip(spec.qkv_columns, (spec.heads, spec.key_heads, spec.key_heads), strict=True)
    return [qkv[..., own].reshape(*tokens, heads, spec.head_size) for own, heads in parts]


def _join_heads(attended: Any, copies: int) -> jax.Array | Quantized:
    """Rows, side by side once for each term of the output projection."""
    *tokens, heads, head_size = attended.shape
    rows = attended.reshape(*tokens, heads * head_size)
    return (
        rows
        if copies == 1
        else dataclasses.replace(rows, values=jnp.concatenate([rows.values] * copies, -1))
    )
