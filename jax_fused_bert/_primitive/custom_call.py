"""What an op's handler, or that of its gradient, is given and gives back."""

import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_fused_bert import _extension
from jax_fused_bert._primitive.pieces import Pieces
from jax_fused_bert._primitive.program import Buffer, Step
from jax_fused_bert._primitive.signature import NUMBER, Shape, Signature

# The types of one piece of each buffer, by their names in the handler.
Buffers = dict[str, ShapedArray]


class CustomCall:
    """The forward handler's call: operands in, results out."""

    is_higher_order = False

    def __init__(self, op: str, signature: Signature, operands: Mapping[str, ShapedArray]):
        self.op, self.signature, self.operands = op, signature, operands
        self.handler = op
        # What the handler calls each of the primitive's arguments.
        self.arguments = list(operands)

    def pieces(self, cuts: Shape = ()) -> Pieces:
        return Pieces(self.signature, self.operands, cuts)

    def _passed(self, pieces: Pieces) -> list[str]:
        """A call in one piece leaves out `NUMBER`, which would cost a kernel of its own."""
        return [name for name in self.operands if name != NUMBER or pieces.count > 1]

    def options(self) -> dict[str, _extension.Option]:
        """With `numbers`, a handler that lacks `NUMBER` counts up to that, again and again."""
        numbers = {"numbers": self.operands[NUMBER].size} if NUMBER in self.operands else {}
        return self.signature.options | numbers

    def inputs(self, pieces: Pieces) -> Buffers:
        return {
            name: ShapedArray(pieces.piece_shape(name), self.operands[name].dtype)
            for name in self._passed(pieces)
        }

    def outputs(self, pieces: Pieces) -> Buffers:
        return {
            name: ShapedArray(pieces.piece_shape(name), dtype)
            for name, dtype in self.signature.result_dtypes.items()
        }

    def cut(self, pieces: Pieces, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        """The inputs, from the primitive's arguments."""
        arrays = dict(zip(self.operands, arguments, strict=False))
        return [pieces.cut(name, arrays[name]) for name in self._passed(pieces)]

    def join(self, pieces: Pieces, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The primitive's results."""
        return list(map(pieces.join, self.signature.results, outputs))

    def step(self, pieces: Pieces) -> Step:
        """The step for one piece. Each buffer is an array of its own, whose base is its name."""
        inputs, outputs = (
            {name: Buffer(name, 0, x.dtype, x.shape) for name, x in types.items()}
            for types in (self.inputs(pieces), self.outputs(pieces))
        )
        return Step(self.handler, self.options(), inputs, outputs, self.signature.forced_kernels)

    def plan(self, pieces: Pieces) -> _extension.Plan:
        return self.step(pieces).plan()


class BackwardCall(CustomCall):
    """The backward handler's call, in which `d_x` is the cotangent of `x`.

    That of the first result is always given. Those of parameters, and of operands named in
    `summed`, are sums over the groups that share them, and float32 if they are yet to be added to
    others. The rest are given for each group.
    """

    def __init__(
        self,
        op: str,
        signature: Signature,
        operands: Mapping[str, ShapedArray],
        cotangents: Sequence[str],
        wrt: Sequence[str],
        summed: Collection[str],
        is_higher_order: bool,
    ):
        super().__init__(op, signature, operands)
        self.handler, self.is_higher_order = f"{op}_backward", is_higher_order
        self.arguments += [f"d_{name}" for name in cotangents]
        self.given, self.wrt = cotangents, wrt
        self.cotangents = list(dict.fromkeys([next(iter(signature.results)), *cotangents]))
        self.unshared = {x: bool(signature.operands[x].leading) and x not in summed for x in wrt}

    def inputs(self, pieces: Pieces) -> Buffers:
        results = super().outputs(pieces)
        return super().inputs(pieces) | {f"d_{name}": results[name] for name in self.cotangents}

    def outputs(self, pieces: Pieces) -> Buffers:
        def gradient(name: str, unshared: bool) -> ShapedArray:
            dtype = self.operands[name].dtype
            shape = pieces.piece_shape(name, unshared)
            if not unshared and pieces.count * math.prod(shape) > self.operands[name].size:
                dtype = jnp.promote_types(dtype, np.float32)
            return ShapedArray(shape, dtype)

        return {f"d_{name}": gradient(name, each) for name, each in self.unshared.items()}

    def cut(self, pieces: Pieces, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        given = dict(zip(self.given, arguments[len(self.operands) :], strict=True))
        for name in self.cotangents:
            if name not in given:
                given[name] = jnp.zeros(pieces.shapes[name], self.signature.result_dtypes[name])
        return super().cut(pieces, arguments) + [pieces.cut(x, given[x]) for x in self.cotangents]

    def join(self, pieces: Pieces, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            pieces.sum_copies(name, output, self.unshared[name])
            .reshape(self.operands[name].shape)
            .astype(self.operands[name].dtype)
            for name, output in zip(self.wrt, outputs, strict=True)
        ]

    def plan(self, pieces: Pieces) -> _extension.Plan:
        if self.signature.saved_items:
            # Where the forward call ran its reference, nothing was saved.
            signature = self.signature.without_saved().saving()
            operands = {name: self.operands[name] for name in signature.operands}
            forward = CustomCall(self.op, signature, operands)
            forward.plan(forward.pieces(pieces.cuts))
        return super().plan(pieces)
