"""What an op's handler, or that of its gradient, is given and gives back."""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert import _extension
from jax_fused_bert._primitive.pieces import Pieces
from jax_fused_bert._primitive.program import Buffer, Step
from jax_fused_bert._primitive.reference import Arrays
from jax_fused_bert._primitive.signature import NUMBER, Derivative, Shape, Signature


class CustomCall:
    """The forward handler's call: operands in, results out. `operands` has their types."""

    is_higher_order = False

    def __init__(self, op: str, signature: Signature, operands: Arrays, cuts: Shape):
        self.op, self.signature, self.operands = op, signature, operands
        self.handler, self.pieces = op, Pieces(signature, operands, cuts)
        # What the handler calls each of the primitive's arguments.
        self.arguments = list(operands)
        # A call in one piece leaves out `NUMBER`, which would cost a kernel of its own.
        self._passed = [name for name in operands if name != NUMBER or self.pieces.count > 1]

    def step(self) -> Step:
        """The step for one piece. Each buffer is an array of its own, whose base is its name."""

        def buffer(name: str, dtype: np.dtype) -> Buffer:
            return Buffer(name, 0, dtype, self.pieces.piece_shape(name))

        options = self.signature.options
        if NUMBER in self.operands:
            # A handler that lacks that operand counts up to this, again and again.
            options["numbers"] = self.operands[NUMBER].size
        inputs = {name: buffer(name, self.operands[name].dtype) for name in self._passed}
        outputs = {name: buffer(name, x) for name, x in self.signature.result_dtypes.items()}
        forcing = self.signature.forced_kernels, self.signature.forced_sm
        return Step(self.handler, options, inputs, outputs, *forcing)

    def cut(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        """The inputs, from the primitive's arguments."""
        arrays = dict(zip(self.operands, arguments, strict=False))
        return [self.pieces.cut(name, arrays[name]) for name in self._passed]

    def join(self, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        """The primitive's results."""
        return list(map(self.pieces.join, self.signature.results, outputs))

    def plan(self) -> _extension.Plan:
        return self.step().plan()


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
        operands: Arrays,
        cuts: Shape,
        of: Derivative,
        summed: Collection[str],
    ):
        super().__init__(op, signature, operands, cuts)
        self.handler, self.is_higher_order = f"{op}_backward", bool(of.directions)
        self.given = of.cotangents
        self.arguments += [f"d_{name}" for name in self.given]
        self.cotangents = list(dict.fromkeys([next(iter(signature.results)), *self.given]))
        self.unshared = {x: bool(signature.operands[x].leading) and x not in summed for x in of.wrt}

    def step(self) -> Step:
        step, gradients = super().step(), {}
        for name in self.cotangents:
            step.inputs[f"d_{name}"] = step.outputs[name]._replace(base=f"d_{name}")
        for name, unshared in self.unshared.items():
            dtype, shape = self.operands[name].dtype, self.pieces.piece_shape(name, unshared)
            if not unshared and self.pieces.count * math.prod(shape) > self.operands[name].size:
                dtype = jnp.promote_types(dtype, np.float32)
            gradients[f"d_{name}"] = Buffer(f"d_{name}", 0, dtype, shape)
        step.outputs = gradients
        return step

    def cut(self, arguments: Sequence[jax.Array]) -> list[jax.Array]:
        pieces = self.pieces
        given = dict(zip(self.given, arguments[len(self.operands) :], strict=True))
        for name in self.cotangents:
            if name not in given:
                given[name] = jnp.zeros(pieces.shapes[name], self.signature.result_dtypes[name])
        return super().cut(arguments) + [pieces.cut(x, given[x]) for x in self.cotangents]

    def join(self, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            self.pieces.sum_copies(name, output, unshared)
            .reshape(self.operands[name].shape)
            .astype(self.operands[name].dtype)
            for (name, unshared), output in zip(self.unshared.items(), outputs, strict=True)
        ]

    def plan(self) -> _extension.Plan:
        if self.signature.saved_items:
            # Where the forward call ran its reference, nothing was saved.
            signature = self.signature.without_saved().saving()
            operands = {name: self.operands[name] for name in signature.operands}
            CustomCall(self.op, signature, operands, self.pieces.cuts).plan()
        return super().plan()
