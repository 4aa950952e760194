"""Our attention with the arguments that Flax's layers pass. It imports nothing of Flax."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fused_bert.ops.attention.padded import dot_product_attention
from jax_fused_bert.ops.numerics import allows_tf32, widen


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> jax.Array:
    """An `attention_fn` for the multi-head attention of Flax NNX and Linen.

    It takes and returns what Flax's `dot_product_attention` does. As there, a query that sees no
    key gives the mean of the values. The softmax is always in float32, so
    `force_fp32_for_softmax` only widens the result, as it does there. Dropout draws other masks
    from a key than Flax's does.

    Example:
      >>> nnx.MultiHeadAttention(12, 768, attention_fn=fb.flax_attention, decode=False, rngs=rngs)
    """
    einsums = einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum
    if module is not None or any(einsums):
        raise ValueError(
            "flax_attention: the attention weights never exist as an array, so they cannot be sown "
            "or passed to a custom einsum."
        )
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    mask = None if mask is None else jnp.asarray(mask, bool)
    rate = 0 if deterministic else dropout_rate
    attend: Callable[..., Any] = functools.partial(
        dot_product_attention,
        is_causal=is_causal,
        return_residual=True,
        dropout_rate=rate,
        dropout_key=dropout_rng,
    )
    with _precision(precision):
        if rate and broadcast_dropout:
            out, lse = _with_one_dropout_mask(attend, query, key, value, bias, mask)
        else:
            out, lse = attend(query, key, value, bias, mask)
    if force_fp32_for_softmax:
        out = widen(out)
    if mask is None:
        return out
    mean = widen(value).mean(-3, keepdims=True).astype(out.dtype)
    return jnp.where(lse[..., None] == -jnp.inf, _for_each_head(mean, query), out)


def _precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("default" if _allows_tf32(precision) else "highest")


def _allows_tf32(precision: Any) -> bool:
    """Whether TF32 is at least as precise as this `precision` of `jax.lax.dot_general`."""
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(precision, str):
        precision = presets.__members__.get(precision, precision)
    if isinstance(precision, presets):
        name = "default" if precision is presets.DEFAULT else precision.name
        with jax.default_matmul_precision(name):
            return allows_tf32()
    if isinstance(precision, jax.lax.DotAlgorithm):
        return False
    choices = precision if isinstance(precision, tuple | list) else [precision]
    return jax.lax.Precision.HIGHEST not in map(jax.lax.Precision, choices)


def _for_each_head(x: jax.Array, query: jax.Array) -> jax.Array:
    return jnp.repeat(x, query.shape[-2] // x.shape[-2], -2)


def _with_one_dropout_mask(
    attend: Callable[..., Any], query: Any, key: Any, value: Any, bias: Any, mask: Any
) -> tuple[jax.Array, jax.Array]:
    """Mapping over the sequences and the heads gives each the same mask, as a loop would."""

    @functools.partial(jnp.vectorize, signature="(t,h),(s,h),(s,h),(a,b),(c,d)->(t,h),(t)")
    def one_head(query: Any, key: Any, value: Any, bias: Any, mask: Any) -> Any:
        out, lse = attend(query[:, None], key[:, None], value[:, None], bias, mask)
        return out[:, 0], lse[:, 0]

    qkv = (_for_each_head(x, query).swapaxes(-2, -3) for x in (query, key, value))
    scores = map(jnp.atleast_2d, (0.0 if bias is None else bias, True if mask is None else mask))
    out, lse = one_head(*qkv, *scores)
    return out.swapaxes(-2, -3), lse.swapaxes(-1, -2)
