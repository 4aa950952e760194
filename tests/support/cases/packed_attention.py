"""Sequences for packed_attention, with good and malformed offsets."""

import numpy as np

from support.harness import INT32_MAX, int32, normal

RAGGED = [5, 0, 130, 1, 64, 33]
TILE_EDGES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 160, 192, 383, 384, 385, 511, 512, 513]


def batch(lengths, dtype, heads=2, head_size=64, spare=5):
    """Random sequences and their offsets, followed by spare rows of NaN."""
    cu_seqlens = int32(np.cumsum([0, *lengths]))
    qkv = normal(0, (cu_seqlens[-1] + spare, 3, heads, head_size), dtype)
    qkv[cu_seqlens[-1] :] = np.nan
    return qkv, cu_seqlens


def ramp(tokens, dtype, query=0, key=0):
    """All scores are equal and value `t` is `t`, so a result is its sequence's mean position."""
    qkv = np.empty((tokens, 3, 1, 64), dtype)
    qkv[:, 0], qkv[:, 1], qkv[:, 2] = query, key, by_token(range(tokens))
    return qkv


def by_token(values):
    return np.array(values).reshape(-1, 1, 1)


def very_negative_scores(dtype):
    qkv, cu_seqlens = batch([1, 64, 65, 192], dtype, heads=1, spare=0)
    qkv[:] = by_token([4, -4, 1])
    return qkv, cu_seqlens


def between_good_offsets(malformed, good):
    """The first and last examples are malformed, so that a stray access leaves the buffers."""
    return int32([row for bad in malformed for row in (bad, good)][:-1])


MALFORMED = between_good_offsets(
    [
        [0, 5, 3],
        [0, -1, 4],
        [0, 3, 300],
        [7, 2, 0],
        [0, INT32_MAX, INT32_MAX],
        [-INT32_MAX - 1, INT32_MAX, -INT32_MAX - 1],
        [-9, 4, 99],
    ],
    [0, 3, 7],
)
