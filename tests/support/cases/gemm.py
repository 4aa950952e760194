"""Operands of linear and gemm."""

import itertools

import numpy as np
from hypothesis import strategies as st

from support import harness
from support.harness import F32, normal

TRANSPOSES = list(itertools.product([False, True], repeat=2))


def layer(m, k, n, dtype, parameters=None):
    """An input, a weight and a bias, whose product has the scale of 1."""
    weight = normal(1, (k, n), dtype, scale=max(k, 1) ** -0.5)
    return normal(0, (m, k), dtype), weight, normal(2, n, parameters or dtype)


def post_norm(m, n, dtype, parameters=None):
    """Rows differ in mean and spread, so that one row's statistics cannot serve for another."""
    residual = normal(3, (m, n), F32) * (1 + np.arange(m)[:, None] % 3) + normal(4, (m, 1), F32)
    norm = harness.norm_parameters(n, parameters or dtype)
    return {"residual": residual.astype(dtype), "norm": norm}


def product(m, k, n, dtype, transposes=(False, False), batches=((), ())):
    """The operands of `gemm`, and the options that say how they are stored."""
    a = normal(0, (*batches[0], *((k, m) if transposes[0] else (m, k))), dtype)
    b = normal(1, (*batches[1], *((n, k) if transposes[1] else (k, n))), dtype, max(k, 1) ** -0.5)
    return (a, b), dict(zip(["transpose_a", "transpose_b"], transposes, strict=True))


def sizes(most):
    """Sizes of any kind, and as often the multiples of 8 that the fastest kernels need."""
    return st.integers(1, most // 8).map(lambda n: 8 * n) | st.integers(8, most)
