"""Sequences for attention in int8."""

import dataclasses

import numpy as np

from support import oracles
from support.eight_bits import quantized
from support.harness import F16, F32, int32, normal

# Means of unit-variance values, of which a few saturate.
TO_INT8 = {"out_scale": np.array(0.01, F32)}


def draw(seed, shape, floats=F16, scale=1.0):
    return quantized(normal(seed, shape, floats, scale), axis=None)


def batch(lengths, heads=2, head_size=64, spare=5, floats=F16, layout="T3NH"):
    """Random sequences and their offsets. Spare rows would win any softmax that they entered."""
    cu_seqlens = int32(np.cumsum([0, *lengths]))
    qkv = draw(0, (cu_seqlens[-1] + spare, 3, heads, head_size), floats)
    qkv.values[cu_seqlens[-1] :] = 127
    order = ["T3NH".index(axis) for axis in ("3NTH" if layout == "interleaved" else layout)]
    values = np.ascontiguousarray(qkv.values.transpose(order))
    values = oracles.interleave(values) if layout == "interleaved" else values
    return dataclasses.replace(qkv, values=values), cu_seqlens
