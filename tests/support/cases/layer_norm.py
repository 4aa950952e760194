"""Operands of layer_norm."""

from support import harness
from support.harness import normal


def operands(shape, dtype, parameters=None):
    """Every operand, by name. `x` stands apart, since it gives the call its dtype."""
    width, parameters = shape[-1], parameters or dtype
    gamma, beta = harness.norm_parameters(width, parameters)
    extras = {"bias": normal(1, width, parameters), "residual": normal(2, shape, dtype)}
    return (normal(0, shape, dtype), gamma, beta), extras
