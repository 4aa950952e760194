"""Models in 8 bits."""

import dataclasses

import jax

from support import harness
from support.harness import F16


def in_8_bits(model, dtype, floats=F16):
    model = dataclasses.replace(jax.tree.map(lambda x: x.astype(floats), model), dtype=floats)
    with harness.on_cpu():
        return jax.device_get(model.quantize(dtype))
