"""Turns hidden states into logits."""

import jax
import jax.numpy as jnp

from jax_fused_bert.bert.parameters import Model
from jax_fused_bert.ops import packing
from jax_fused_bert.ops.dropout import dropout
from jax_fused_bert.ops.numerics import allows_tf32, contract
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.unpack import unpack_rows


def per_sequence(
    model: Model, states: jax.Array, first: jax.Array, key: jax.Array | None
) -> jax.Array:
    """The logits of the rows `first` of `[..., tokens, width]`, and zeros for rows past its end."""
    exists = first < states.shape[-2]
    logits = _logits(model, unpack_rows(states, jnp.where(exists, first, -1)), key)
    return packing.zero_unless(exists, logits)


def per_token(
    model: Model, states: jax.Array, real: jax.Array, key: jax.Array | None
) -> jax.Array | None:
    """The logits of every real row, if the model has a head."""
    return None if model.head is None else packing.zero_unless(real, _logits(model, states, key))


def _logits(model: Model, x: jax.Array, key: jax.Array | None) -> jax.Array:
    config, p = model.config, model.head
    assert p is not None and config.head is not None
    layout = config.family.heads[config.head]
    rate = 0 if layout.dropout is None else getattr(config, layout.dropout)
    rate = config.hidden_dropout_prob if rate is None else rate
    first_key, second_key = (None, None) if key is None else jax.random.split(key)
    if p.dense_weight is not None:
        x = linear(
            dropout(x, rate * layout.drops_input, first_key),
            p.dense_weight.astype(x.dtype),
            p.dense_bias,
            activation=layout.activation or config.activation,
            norm=None
            if p.dense_gamma is None or p.dense_beta is None
            else (p.dense_gamma, p.dense_beta),
            epsilon=config.layer_norm_eps,
        )
    weight = model.embeddings.word_table.T if p.logits_weight is None else p.logits_weight
    x = dropout(x, rate, second_key)
    # XLA's product is faster than our GEMM for a float32 result of such odd widths.
    logits = contract("...k,kn->...n", x, weight.astype(x.dtype), allows_tf32())
    return logits + jax.lax.broadcast_to_rank(p.logits_bias, logits.ndim).astype(logits.dtype)
