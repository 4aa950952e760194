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
from jax_fused_bert.ops.dropout import dropout
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.quantization import Quantized
from jax_fused_bert.ops.rope import rope
from jax_fused_bert.ops.unpack import take_rows, unpack_rows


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
    positions: jax.Array | None = None,
    rows: jax.Array | None = None,
    *,
    spec: LayerSpec,
    result: Format,
    zero_spare_rows: bool = False,
    **lengths: Any,
) -> Stream:
    """Rows after the last sequence cost nothing, and are unspecified unless they are to be zero.

    Args:
      p: The parameters of this layer alone. A `head_gamma` has a row for each query and key head.
      keys: One for each of the spec's dropout rates, or None for no dropout.
      positions: Each token's, if the spec has rotary positions.
      rows: The only ones whose results are wanted, `[..., count]`, if not all are.
      result: The format that the next layer takes.
      **lengths: `max_seqlen` and `length_limit`, as in `packed_attention`.
    """
    recipe = Recipe.of(p)
    count: jax.Array | None = cu_seqlens[..., -1]

    def drop(site: int) -> dict[str, Any]:
        return (
            {}
            if keys is None
            else {"dropout_rate": spec.dropout_rates[site], "dropout_key": keys[site]}
        )

    def add_and_norm(norm: Any, site: int, to: Format) -> dict[str, Any]:
        is_quantized = to.dtype is not None
        also = {"return_sum": True} if spec.pre_norm else {"return_unquantized": is_quantized}
        options = {"norm": norm, "norm_type": spec.norm, "epsilon": spec.epsilon}
        options |= {"residual": stream.residual, "token_count": count}
        return options | drop(site) | to.as_result | also

    qkv = linear(stream.x, p.qkv_weight, p.qkv_bias, token_count=count)
    *tokens, _ = qkv.shape
    if spec.rope_theta is not None:
        assert positions is not None
        qkv = rope(
            qkv.reshape(*tokens, spec.heads + 2 * spec.key_heads, spec.head_size),
            positions,
            theta=spec.rope_theta,
            scaling=spec.rope_factor,
            gamma=getattr(p, "head_gamma", None),
            epsilon=spec.epsilon,
            rotated_heads=spec.heads + spec.key_heads,
            token_count=count,
        )
    is_grouped = spec.key_heads != spec.heads
    heads = [spec.heads + 2 * spec.key_heads] if is_grouped else [3, spec.heads]
    attended = packed_attention(
        qkv.reshape(*tokens, *heads, spec.head_size),
        cu_seqlens,
        key_heads=spec.key_heads if is_grouped else None,
        scale=spec.scale,
        is_causal=spec.is_causal,
        local_window_size=spec.window,
        relative_bias=relative_bias,
        out_dtype=recipe.out.dtype,
        **drop(0) | lengths,
    )
    attended = _join_heads(attended, recipe.out_terms(spec.width))
    if rows is not None:
        attended, stream, count = _take(attended, rows), Stream.of(_take(stream[1], rows)), None
    ending = add_and_norm((p.attention_gamma, p.attention_beta), 1, recipe.up)
    stream = Stream.of(linear(attended, p.out_weight, p.out_bias, **ending))

    activation: dict[str, Any] = {"activation": spec.activation, "gated": spec.gated}
    activation |= recipe.down.as_result
    inner = linear(stream.x, p.up_weight, p.up_bias, token_count=count, **activation)
    if keys is not None and spec.inner_dropout_rate:
        inner = dropout(inner, spec.inner_dropout_rate, keys[3])
    ending = add_and_norm((p.output_gamma, p.output_beta), 2, result)
    ending["zero_spare_rows"] = zero_spare_rows and count is not None
    return Stream.of(linear(inner, p.down_weight, p.down_bias, **ending))


def _take(x: Any, rows: jax.Array) -> Any:
    """Those rows of floats, or of 8-bit values with one scale. A negative row gives zeros."""
    if not isinstance(x, Quantized):
        return unpack_rows(x, rows)
    take = jnp.vectorize(take_rows, signature="(t,w),(r)->(r,w)")
    return dataclasses.replace(x, values=take(x.values, rows))


def _join_heads(attended: Any, copies: int) -> jax.Array | Quantized:
    """Rows, side by side once for each term of the output projection."""
    *tokens, heads, head_size = attended.shape
    rows = attended.reshape(*tokens, heads * head_size)
    return (
        rows
        if copies == 1
        else dataclasses.replace(rows, values=jnp.concatenate([rows.values] * copies, -1))
    )
