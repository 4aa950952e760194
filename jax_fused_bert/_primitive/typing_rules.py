"""The types of an op's results: their shapes, explicit shardings and varying mesh axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jax_fused_bert._primitive.signature import Signature


def vary_together(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Inside shard_map, casts all operands to vary over the same mesh axes.

    The cast's transpose is what sums a parameter's gradient over the shards.
    """
    varying = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    union = frozenset().union(*varying.values())
    order = jax.sharding.get_abstract_mesh().axis_names

    def cast(name: str) -> jax.Array:
        missing = tuple(axis for axis in order if axis in union - varying[name])
        return jax.lax.pcast(arrays[name], missing, to="varying") if missing else arrays[name]

    return {name: cast(name) for name in arrays}


def require_unsharded(op: str, name: str, last_axes: Sequence[str], operand: ShapedArray) -> None:
    entries = tuple(operand.sharding.spec)[operand.ndim - len(last_axes) :]
    for axis, entry in zip(last_axes, entries, strict=True):
        if entry is not None:
            raise ValueError(
                f"{op}: the {axis.rstrip('?')} axis of {name} must not be sharded, got "
                f"{operand}. Reshard it, or call the op inside jax.shard_map."
            )


def result_types(
    op: str, signature: Signature, operands: Mapping[str, ShapedArray]
) -> dict[str, ShapedArray]:
    """Results are sharded along their leading axes as the operands are."""
    spec: list[Any] = [None] * len(signature.leading_shape(operands))
    for name, axes in signature.operands.items():
        require_unsharded(op, name, axes.named, operands[name])
        leading, _ = axes.split(tuple(operands[name].sharding.spec))
        for index, entry in enumerate(leading, len(spec) - len(leading)):
            if entry is not None and spec[index] not in (None, entry):
                raise ValueError(
                    f"{op}: leading axis {index} of {name} must be sharded over {spec[index]!r} "
                    f"as in the other operands, got {operands[name]}."
                )
            spec[index] = spec[index] or entry
    # Updating an operand's type keeps its mesh and varying axes, which a new one would drop.
    like = max(operands.values(), key=lambda aval: not aval.sharding.mesh.empty)
    return {
        name: like.update(
            shape=shape,
            dtype=signature.result_dtypes[name],
            weak_type=False,
            sharding=like.sharding.update(spec=PartitionSpec(*spec)),
        )
        for name, shape in signature.result_shapes(operands).items()
    }
