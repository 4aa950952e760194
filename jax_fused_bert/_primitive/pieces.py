"""The shapes in which handlers see their buffers.

A buffer is `[pieces, groups, rows, *named]`. `rows` is there only for operands that have rows, and
`groups` is 1 for an operand that all groups share. Pieces are independent problems, one for each
device that the call may be split over. XLA's batch partitioner shards that axis, so each device
gets its own rows and one copy of the parameters.
"""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive.signature import Axes, Shape, Shaped, Signature


class Pieces:
    """Cuts each leading axis of a call into `cuts[axis]` parts, and joins the results again.

    With `unshared`, an operand has an entry for each group even if they all share it.
    """

    def __init__(self, signature: Signature, operands: Mapping[str, Shaped], cuts: Shape):
        self.leading = signature.leading_shape(operands)
        self.group_rank = signature.group_rank(operands)
        self.cuts = cuts or (1,) * len(self.leading)
        self.count = math.prod(self.cuts)
        self.inner = tuple(size // cut for size, cut in zip(self.leading, self.cuts, strict=True))
        self.shapes = {
            name: signature.padded_shape(name, operand.shape, len(self.leading))
            for name, operand in operands.items()
        } | signature.result_shapes(operands)
        self.axes: dict[str, Axes] = signature.operands | signature.results

    def _inner_shape(self, name: str, unshared: bool) -> tuple[Shape, Shape]:
        """The group axes and the row axes of one piece of a buffer."""
        groups, rows = self.inner[: self.group_rank], self.inner[self.group_rank :]
        if not unshared and all(size == 1 for size in self.shapes[name][: self.group_rank]):
            groups = (1,) * len(groups)
        return groups, rows if self.axes[name].has_rows else (1,) * len(rows)

    def piece_shape(self, name: str, unshared: bool = False) -> Shape:
        groups, rows = self._inner_shape(name, unshared)
        axes = self.axes[name]
        named = axes.split(self.shapes[name])[1]
        return (math.prod(groups), *[math.prod(rows)] * axes.has_rows, *named)

    def cut(self, name: str, array: jax.Array, unshared: bool = False) -> jax.Array:
        own, named = self.axes[name].split(self.shapes[name])
        pairs = [(1, 1) if n == 1 else (c, n // c) for n, c in zip(own, self.cuts, strict=True)]
        array = array.reshape(sum(pairs, ()) + named)
        array = jnp.moveaxis(array, range(0, 2 * len(own), 2), range(len(own)))
        groups, rows = self._inner_shape(name, unshared)
        array = jnp.broadcast_to(array, self.cuts + groups + rows + named)
        return array.reshape(self.count, *self.piece_shape(name, unshared))

    def join(self, name: str, array: jax.Array) -> jax.Array:
        rank = len(self.leading)
        array = array.reshape(self.cuts + self.inner + self.shapes[name][rank:])
        return jnp.moveaxis(array, range(rank), range(0, 2 * rank, 2)).reshape(self.shapes[name])

    def sum_copies(self, name: str, gradient: jax.Array, unshared: bool) -> jax.Array:
        """The transpose of `cut`: an operand's gradient from those of its copies."""
        if gradient.size > math.prod(self.shapes[name]):
            gradient = gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32))
        cut = functools.partial(self.cut, name, unshared=unshared)
        operand = jax.ShapeDtypeStruct(self.shapes[name], gradient.dtype)
        return jax.linear_transpose(cut, operand)(gradient)[0]
