"""Extends a reference, written for one group, to any leading axes and to derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive.signature import Signature

Arrays = dict[str, Any]
Function = Callable[[Arrays], Arrays]

# reference(operands, **options) gives the results by name.
Reference = Callable[..., Arrays]
# backward(operands, cotangents, **options) gives the cotangents of floating-point operands.
Backward = Callable[..., Arrays]


def forward(signature: Signature, reference: Reference) -> Function:
    """The op as a function of whole operands."""
    return functools.partial(_over_groups, signature, _one_group(signature, reference))


def pullback(
    signature: Signature,
    reference: Reference,
    backward: Backward | None,
    cotangents: Arrays,
    wrt: Sequence[str],
) -> Function:
    """The function from operands to the cotangents of those named in `wrt`."""
    one_group = _one_group(signature, reference)
    if backward is not None:
        one_group = _with_backward(one_group, functools.partial(backward, **signature.options))

    def pull(operands: Arrays) -> Arrays:
        def chosen(varied: Arrays) -> Arrays:
            results = _over_groups(signature, one_group, operands | varied)
            return {name: results[name] for name in cotangents}

        return jax.vjp(chosen, {name: operands[name] for name in wrt})[1](cotangents)[0]

    return pull


def along(function: Function, direction: Arrays) -> Function:
    """The derivative of `function` in a direction that names some of its operands."""

    def derivative(operands: Arrays) -> Arrays:
        varied = {name: operands[name] for name in direction}
        return jax.jvp(lambda varied: function(operands | varied), (varied,), (direction,))[1]

    return derivative


def _one_group(signature: Signature, reference: Reference) -> Function:
    def function(operands: Arrays) -> Arrays:
        results = reference(operands, **signature.options)
        # Only handlers save anything. NaN keeps one from taking this for its own.
        for name, axes, dtype in signature.saved_items:
            if name in signature.results and name not in results:
                results[name] = jnp.full(signature.full_shape(axes, operands), jnp.nan, dtype)
        return {name: results[name].astype(t) for name, t in signature.result_dtypes.items()}

    return function


def _with_backward(function: Function, backward: Backward) -> Function:
    def pull(operands: Arrays, cotangents: Arrays) -> tuple[Arrays]:
        return (dict.fromkeys(operands) | backward(operands, cotangents),)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda operands: (function(operands), operands), pull)
    return wrapped


def _over_groups(signature: Signature, function: Function, operands: Arrays) -> Arrays:
    """Maps `function` over the group axes, without copying what the groups share."""
    leading, group_rank = signature.leading_shape(operands), signature.group_rank(operands)
    mapped: dict[str, list[bool]] = {}
    arrays = {}
    for name, axes in signature.operands.items():
        shape = signature.padded_shape(name, operands[name].shape, len(leading))
        own, named = axes.split(shape)
        mapped[name] = [own[i] == leading[i] for i in range(group_rank)]
        groups = tuple(own[i] for i in range(group_rank) if mapped[name][i])
        if axes.has_rows:
            rows = operands[name].reshape(groups + own[group_rank:] + named)
            arrays[name] = jnp.broadcast_to(rows, groups + leading[group_rank:] + named)
        else:
            arrays[name] = operands[name].reshape(groups + named)
    for i in reversed(range(group_rank)):
        function = jax.vmap(function, ({name: 0 if mapped[name][i] else None for name in arrays},))
    return function(arrays)
