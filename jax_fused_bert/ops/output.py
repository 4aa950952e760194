"""The form of an op's result: floats, or the next product's 8-bit operand, or both."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import checks, inputs, quantization
from jax_fused_bert.ops.quantization import Quantized


class Output(NamedTuple):
    """What a call asks for.

    Attributes:
      float_dtype: That of a floating-point result, or what an 8-bit one stands for.
      eight_bits: The dtype of an 8-bit result.
      scale: Its static scale. Without one, the op finds a scale for each row.
      hadamard: Whether its rows pass through the Hadamard transform.
      keep_floats: Whether the floating-point result is returned beside it.
    """

    float_dtype: np.dtype
    eight_bits: np.dtype | None = None
    scale: jax.Array | None = None
    hadamard: bool = False
    keep_floats: bool = False

    @classmethod
    def parse(
        cls,
        op: str,
        like: inputs.Input,
        out_dtype: DTypeLike | None,
        out_scale: ArrayLike | None,
        rotate: bool = False,
        return_unquantized: bool = False,
    ) -> "Output":
        """Checks a call's arguments. Defaults come from its input, `like`."""
        float_dtype = inputs.float_dtype(like)
        if out_dtype is None:
            out_dtype = float_dtype if out_scale is None else like.dtype
        if (eight_bits := quantization.as_eight_bits(out_dtype)) is None:
            out_dtype = checks.float_dtype(op, "out_dtype", out_dtype, "int8 or float8_e4m3fn")
            given = {
                "out_scale": out_scale is not None,
                "rotate": rotate,
                "return_unquantized": return_unquantized,
            }
            for name in filter(given.get, given):
                raise ValueError(f"{op}: {name} needs an 8-bit out_dtype, got {out_dtype}.")
            return cls(out_dtype)
        if out_scale is not None:
            out_scale = quantization.checked_scale(op, "out_scale", out_scale)
            if out_scale.ndim:
                raise ValueError(f"{op}: out_scale must be a scalar, got {out_scale.shape}.")
        return cls(float_dtype, eight_bits, out_scale, bool(rotate), bool(return_unquantized))

    def call(
        self, op: Op, operands: inputs.Operands, axes: str, extras: Any = (), **options: Any
    ) -> Arrays:
        """Calls an op for a result of this form with these axes, and for the results `extras`."""
        if self.eight_bits is not None:  # These are what `finish` and the handler take.
            names = {"out_dtype": self.eight_bits.name, "float_dtype": self.float_dtype.name}
            options |= names | {"hadamard": self.hadamard}
        operands = operands | {"out_scale": (self.scale, "")}
        return op(operands, self.results(axes) | dict(extras), **options)

    def zeroing(self, op: str, zero_spare_rows: bool) -> dict[str, Any]:
        """The option that asks for zeros past the token count."""
        if zero_spare_rows and self.eight_bits is not None:
            raise ValueError(f"{op}: zero_spare_rows needs a floating-point result.")
        return {"zero_spare_rows": True} if zero_spare_rows else {}

    def results(self, axes: str) -> dict[str, tuple[DTypeLike | None, str]]:
        if self.eight_bits is None:
            return {"out": (self.float_dtype, axes)}
        return {
            "out": (self.eight_bits, axes),
            "row_scales": (np.float32 if self.scale is None else None, axes.rpartition(" ")[0]),
            "unquantized": (self.float_dtype if self.keep_floats else None, axes),
        }

    def wrap(self, results: Arrays, *extras: jax.Array) -> Any:
        """What the caller gets: the result, or a tuple of it, its floats and `extras`."""
        out = results["out"]
        if self.eight_bits is not None:
            scale = results["row_scales"] if self.scale is None else self.scale
            out = Quantized(out, scale, self.float_dtype, rotated=self.hadamard)
        if self.keep_floats:
            extras = results["unquantized"], *extras
        return (out, *extras) if extras else out


def finish(
    y: jax.Array,
    operands: Arrays,
    out_dtype: str = "",
    hadamard: bool = False,
    float_dtype: str = "",
    zero_spare_rows: bool = False,
) -> Arrays:
    """In a reference, the results for the wide values `y`."""
    # Kernels keep floats of that dtype between two passes, and references always give zeros.
    del float_dtype, zero_spare_rows
    if not out_dtype:
        return {"out": y}
    values, scale = quantization.encode(y, np.dtype(out_dtype), operands.get("out_scale"), hadamard)
    return {"out": values, "row_scales": scale, "unquantized": y}
