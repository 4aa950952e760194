"""Checks the operands of a product."""

from typing import Any

from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.quantization import Quantized


def summed_axis_last(
    op: str, names: tuple[str, str], a: Quantized, b: Quantized, axes: tuple[int, int]
) -> tuple[Quantized, Quantized]:
    """Two 8-bit operands as tensor cores take them. `axes` are those that are summed over."""
    if a.rotated != b.rotated:
        raise ValueError(f"{op}: {names[0]} and {names[1]} must both be rotated, or neither.")
    return (
        inputs.with_axis_last(op, names[0], a, axes[0]),
        inputs.with_axis_last(op, names[1], b, axes[1]),
    )


def addend(op: str, name: str, value: Any, input_name: str, x: inputs.Input) -> Any:
    """What is added to a product: in the dtype of its input, or in any if that has 8 bits."""
    if value is None or isinstance(x, Quantized):
        return checks.optional_floating(op, name, value)
    return inputs.matching(op, name, checks.array(op, name, value), input_name, x)
