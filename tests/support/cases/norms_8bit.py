"""Calls of layer_norm in 8 bits."""

import dataclasses

import numpy as np

import jax_fused_bert as fb
from support import oracles
from support.eight_bits import check, quantized, uneven
from support.harness import F16, F32, norm_parameters, normal


def skip_norm(rows, width, dtype, floats=F16, axes=(-1, None)):
    """The arguments of a skip layer norm. `x` and the skip share their scales along `axes`."""
    terms = [uneven(seed, (*rows, width), floats, scale=1 + seed) for seed in range(2)]
    if dtype.itemsize == 1:
        terms = [quantized(x, dtype, axis) for x, axis in zip(terms, axes, strict=True)]
    gamma, beta = norm_parameters(width, floats)
    return (terms[0], gamma, beta), {"residual": terms[1], "bias": normal(2, width, floats)}


def interleaved(tokens, width, dtype, groups=()):
    (x, *norm), options = skip_norm((*groups, tokens), width, dtype, axes=(None, None))
    x, skip = (
        dataclasses.replace(term, values=oracles.interleave(term.values))
        for term in (x, options["residual"])
    )
    return (x, *norm), {"residual": skip, "layout": "interleaved", "out_scale": np.array(0.02, F32)}


def check_norm(backend, arguments, **options):
    return check(backend, fb.layer_norm, *arguments[0], **arguments[1] | options)
