"""Operands of embedding_layer_norm."""

import numpy as np

from support import harness
from support.harness import normal


def operands(heights, shape, width, dtype, parameters=None):
    rng = np.random.default_rng(0)
    tables = [normal(i, (height, width), dtype) for i, height in enumerate(heights)]
    ids = [rng.integers(height, size=shape, dtype=np.int32) for height in heights]
    return tables, ids, *harness.norm_parameters(width, parameters or dtype)
