"""Operands, masks and drawn calls of attention on padded batches."""

import jax
import numpy as np
from hypothesis import strategies as st

import jax_fused_bert as fb
from support.harness import DTYPES, Call, int32, normal

# Batch, heads, queries and keys: all different, and the lengths end in the middle of a tile.
B, N, T, S = 3, 4, 70, 141


def qkv(dtype, batch=(B,), tokens=T, key_tokens=S, heads=N, key_heads=None, head_size=64):
    key_shape = (*batch, key_tokens, key_heads or heads, head_size)
    query = normal(0, (*batch, tokens, heads, head_size), dtype)
    return query, normal(1, key_shape, dtype), normal(2, key_shape, dtype)


def coin_flips(*shape):
    return np.random.default_rng(3).random(shape) < 0.7


def lengths(queries, keys):
    return {"query_seq_lengths": int32(queries), "key_value_seq_lengths": int32(keys)}


def key_masks(length):
    """Holes, right padding, left padding, empty tiles between two keys, and no key at all."""
    keys = np.arange(length)
    ends = (keys == 0) | (keys == length - 1)
    return np.stack([coin_flips(length), keys < 33, keys >= length - 40, ends, keys < 0])


def lowest_bias(dtype, mask):
    """A mask as many models write it, by adding the most negative number."""
    return np.where(mask, 0, jax.numpy.finfo(dtype).min).astype(dtype)


@st.composite
def calls(draw):
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    tokens, key_tokens = draw(st.integers(16, 280)), draw(st.integers(1, 280))
    head_size = draw(st.sampled_from([64, 32, 128]) | st.integers(2, 128))
    dtype, heads = draw(st.sampled_from(DTYPES)), key_heads * group
    shapes = st.tuples(*(st.sampled_from([n, 1]) for n in (batch, heads, tokens, key_tokens)))

    def lengths_up_to(most):
        return st.lists(st.integers(0, most), min_size=batch, max_size=batch).map(int32)

    optional = {
        "bias": shapes.map(lambda shape: normal(4, shape, dtype)),
        "mask": shapes.map(lambda shape: coin_flips(*shape)),
        "is_causal": st.just(True),
        "local_window_size": st.tuples(st.integers(0, 200), st.integers(0, 200)),
        "query_seq_lengths": lengths_up_to(tokens - 16).map(lambda lengths: lengths + 16),
        "key_value_seq_lengths": lengths_up_to(key_tokens),
        "return_residual": st.just(True),
    }
    args = qkv(dtype, (batch,), tokens, key_tokens, heads, key_heads, head_size)
    options = draw(st.fixed_dictionaries({}, optional=optional))
    return Call(fb.dot_product_attention, *args, **options)
