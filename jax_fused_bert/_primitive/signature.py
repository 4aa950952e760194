"""Named axes: how an op states its shapes, and how they are checked.

An array's axes are written as in `"... width"`. Named axes are the op's own and are never
sharded; `"heads?"` may also have size 1, and `"3"` is a fixed size. In front may stand:

- `...`: leading axes whose entries are rows. The reference and the kernel take many at once.
- `*`: leading axes whose entries are groups, each a whole problem of its own.
- neither: a parameter. Callers give it no leading axes, though `vmap` may add some.

Leading axes broadcast against each other as in NumPy.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from jax_fused_bert._extension import Option

Shape = tuple[int, ...]

# The operand that numbers a call's rows or groups.
NUMBER = "number"

# In front of a saved result's name, where it is an operand of a derivative.
SAVED = "saved_"

# Smaller groups would leave most of a GEMM tile empty, which costs more than the copy.
_MIN_GROUP_ROWS = 64


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


class Axes(NamedTuple):
    """The axes of one operand or result."""

    leading: str
    named: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Axes":
        words = text.split()
        leading = words.pop(0) if words and words[0] in ("...", "*") else ""
        return cls(leading, tuple(words))

    @property
    def has_rows(self) -> bool:
        return self.leading == "..."

    def split(self, shape: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The leading and the named part of a shape, or of anything with one entry an axis."""
        at = len(shape) - len(self.named)
        return shape[:at], shape[at:]

    def describe(self, sizes: Mapping[str, int]) -> str:
        def one(axis: str) -> str:
            name = axis.rstrip("?")
            return name + (f"={sizes[name]}" if name in sizes else "") + " or 1" * (name != axis)

        return "[" + ", ".join(["..."] * bool(self.leading) + list(map(one, self.named))) + "]"


class Signature(NamedTuple):
    """Everything static about one call of an op."""

    operand_items: tuple[tuple[str, Axes], ...]
    result_items: tuple[tuple[str, Axes, np.dtype], ...]
    option_items: tuple[tuple[str, Option], ...]
    forced_kernels: tuple[str, ...]
    forced_sm: int | None
    use_kernels: bool
    saved_items: tuple[tuple[str, Axes, np.dtype], ...]

    @property
    def operands(self) -> dict[str, Axes]:
        return dict(self.operand_items)

    @property
    def results(self) -> dict[str, Axes]:
        return {name: axes for name, axes, _ in self.result_items}

    @property
    def result_dtypes(self) -> dict[str, np.dtype]:
        return {name: dtype for name, _, dtype in self.result_items}

    @property
    def options(self) -> dict[str, Option]:
        return dict(self.option_items)

    @property
    def has_rows(self) -> bool:
        return any(axes.has_rows for axes in self.operands.values())

    def saving(self) -> "Signature":
        """The call that also gives all that the backward handler needs."""
        more = tuple(item for item in self.saved_items if item[0] not in self.results)
        return self._replace(result_items=self.result_items + more)

    def with_saved(self) -> "Signature":
        """The signature of derivatives, which have that among their operands."""
        more = tuple((SAVED + name, axes) for name, axes, _ in self.saved_items)
        return self._replace(operand_items=self.operand_items + more)

    def without_saved(self) -> "Signature":
        own = tuple(item for item in self.operand_items if not item[0].startswith(SAVED))
        return self._replace(operand_items=own)

    def __repr__(self) -> str:
        words = [*self.operands, *(f"{name}={value}" for name, value in self.option_items)]
        return f"({', '.join(words)})"

    def leading_shape(self, operands: Mapping[str, Shaped]) -> Shape:
        """The operands' leading axes, broadcast together."""
        shapes = (axes.split(operands[name].shape)[0] for name, axes in self.operand_items)
        return jnp.broadcast_shapes(*shapes)

    def padded_shape(self, name: str, shape: Shape, rank: int) -> Shape:
        """An operand's shape with ones in front, so that it has `rank` leading axes."""
        return (1,) * (rank + len(self.operands[name].named) - len(shape)) + shape

    def group_rank(self, operands: Mapping[str, Shaped]) -> int:
        """How many leading axes are groups. Along the others, only rows vary."""
        leading = self.leading_shape(operands)
        rank = len(leading)
        if not self.has_rows:
            return rank
        shapes = {
            name: self.padded_shape(name, x.shape, rank)[:rank] for name, x in operands.items()
        }
        varying = [
            axis + 1
            for name, axes in self.operand_items
            for axis, size in enumerate(shapes[name])
            if not axes.has_rows and size != 1
        ]
        repeating = [
            axis
            for name, axes in self.operand_items
            for axis in range(1, rank)
            if axes.has_rows and _repeats_before(axis, shapes[name], leading)
        ]
        return max(varying or repeating, default=0)

    def full_shape(self, axes: Axes, operands: Mapping[str, Shaped]) -> Shape:
        """The shape of an array that has these axes, and all of the leading ones."""
        sizes = {
            axis: size
            for name, own in self.operand_items
            for axis, size in zip(own.named, own.split(operands[name].shape)[1], strict=True)
        }
        named = (int(axis) if axis.isdigit() else sizes[axis] for axis in axes.named)
        return (*self.leading_shape(operands), *named)

    def result_shapes(self, operands: Mapping[str, Shaped]) -> dict[str, Shape]:
        return {name: self.full_shape(axes, operands) for name, axes in self.results.items()}

    def check_shapes(self, op: str, operands: Mapping[str, Shaped]) -> None:
        """Raises a ValueError that names the first operand whose shape does not fit."""
        sizes: dict[str, int] = {}
        leading: Shape = ()
        for name, axes in self.operand_items:
            shape = operands[name].shape
            expected = f"{op}: {name} must have shape {axes.describe(sizes)}"
            if not _fits(axes, shape, sizes):
                raise ValueError(f"{expected}, got {shape}.")
            try:
                leading = jnp.broadcast_shapes(leading, axes.split(shape)[0])
            except (TypeError, ValueError):
                raise ValueError(
                    f"{expected} with leading axes that broadcast with {leading}, got {shape}."
                ) from None


class Derivative(NamedTuple):
    """Which derivative a primitive computes, as the names of its arguments after the operands."""

    directions: tuple[tuple[str, ...], ...] = ()
    cotangents: tuple[str, ...] = ()
    wrt: tuple[str, ...] = ()  # The operands whose cotangents are the outputs; none in a jvp.


def _repeats_before(axis: int, shape: Shape, leading: Shape) -> bool:
    """Whether the same rows serve every entry of the axes in front, as groups that share them."""
    if set(shape[:axis]) != {1} or set(leading[:axis]) == {1} or shape[axis:] != leading[axis:]:
        return False
    rows = math.prod(leading[axis:])
    return isinstance(rows, int) and rows >= _MIN_GROUP_ROWS


def _fits(axes: Axes, shape: Shape, sizes: dict[str, int]) -> bool:
    """Whether `shape` agrees with the sizes seen so far, to which it adds its own."""
    extra = len(shape) - len(axes.named)
    if extra < 0 or (extra > 0 and not axes.leading):
        return False
    for axis, size in zip(axes.named, shape[extra:], strict=True):
        if axis.endswith("?") and size == 1:
            continue
        if size != (int(axis) if axis.isdigit() else sizes.setdefault(axis.rstrip("?"), size)):
            return False
    return True
