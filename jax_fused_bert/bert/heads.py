"""Turns hidden states into logits."""

import jax
import jax.numpy as jnp

from jax_fused_bert.bert.family import PER_SEQUENCE
from jax_fused_bert.bert.parameters import Head, Model
from jax_fused_bert.bert.sequences import Packed, Padded
from jax_fused_bert.ops import packing
from jax_fused_bert.ops.dropout import dropout
from jax_fused_bert.ops.numerics import allows_tf32, contract
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.unpack import unpack_rows


def is_per_sequence(model: Model) -> bool:
    return model.config.head in PER_SEQUENCE


def needs_every_state(model: Model) -> bool:
    """Whether the logits of a sequence depend on more than its first state."""
    return is_per_sequence(model) and model.config.head_layout.pooling != "first"


def select(states: jax.Array, rows: jax.Array) -> jax.Array:
    """Those rows of `[..., tokens, width]`, and zeros for rows past its end."""
    return unpack_rows(states, jnp.where(rows < states.shape[-2], rows, -1))


def per_sequence(
    model: Model,
    states: jax.Array,
    words: jax.Array,
    sequences: Packed | Padded,
    key: jax.Array | None,
) -> jax.Array:
    """The logits of each sequence, and zeros for an empty one."""
    first = sequences.first()
    exists = first < states.shape[-2]
    match model.config.head_layout.pooling:
        case "late":
            return sequences.mean(per_row(model, states, sequences.real, key))
        case "mean":
            pooled = sequences.mean(states).astype(states.dtype)
        case "last":
            pooled = select(states, sequences.last(words != model.config.pad_token_id))
        case _:
            pooled = select(states, first)
    return per_row(model, pooled, exists, key)


def per_row(model: Model, states: jax.Array, real: jax.Array, key: jax.Array | None) -> jax.Array:
    """The logits of every real row, and zeros for the others."""
    return packing.zero_unless(real, _logits(model, states, key))


def _logits(model: Model, x: jax.Array, key: jax.Array | None) -> jax.Array:
    # A head that is only the tied word table has no arrays.
    config, p = model.config, model.head or Head._make([None] * len(Head._fields))
    layout = config.head_layout
    rate = config.dropout_rate(layout.dropout)
    first_key, second_key = (None, None) if key is None else jax.random.split(key)
    if p.dense_weight is not None:
        x = linear(
            dropout(x, rate * layout.drops_input, first_key),
            p.dense_weight.astype(x.dtype),
            p.dense_bias,
            activation=layout.activation,
            norm=None if p.dense_gamma is None else (p.dense_gamma, p.dense_beta),
            epsilon=config.layer_norm_eps,
        )
    weight = model.embeddings.word_table.T if p.logits_weight is None else p.logits_weight
    x = dropout(x, rate, second_key)
    # XLA's product is faster than our GEMM for a float32 result of such odd widths.
    logits = contract("...k,kn->...n", x, weight.astype(x.dtype), allows_tf32())
    if p.logits_bias is None:
        return logits
    return logits + jax.lax.broadcast_to_rank(p.logits_bias, logits.ndim).astype(logits.dtype)
