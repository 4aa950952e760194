"""Decides how a call runs on a GPU: in our kernels, in XLA's, or as its reference."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax

from jax_fused_bert import _extension
from jax_fused_bert._primitive.custom_call import BackwardCall, CustomCall
from jax_fused_bert._primitive.reference import Arrays, Reference

# What lowering and `jax.default_backend` call it.
CUDA = "cuda", "gpu"


class Site(NamedTuple):
    """What an op's choice between its kernels and XLA may depend on."""

    operands: Arrays  # Their types.
    out: jax.ShapeDtypeStruct
    saves: bool  # Whether it is the forward pass of a gradient.
    is_backward: bool
    is_fused: bool  # Whether its kernels would share a custom call with their neighbours.
    sm: int


# `rule(site, **options)` gives None, or why XLA is the faster and a function like the reference.
XlaRule = Callable[..., tuple[str, Reference] | None]


class Route(NamedTuple):
    kind: Literal["kernel", "xla", "reference"]
    reason: str = ""  # Why it is not "kernel".
    is_fallback: bool = False  # Whether a kernel was wanted, and none covers the call.
    kernels: tuple[str, ...] = ()
    function: Reference | None = None  # What XLA runs.


def choose(call: CustomCall, xla: XlaRule | None, platform: str, is_fused: bool = False) -> Route:
    signature, is_backward = call.signature, isinstance(call, BackwardCall)
    if platform not in CUDA:
        return Route("reference", f"JAX runs on {platform}, not CUDA")
    if not signature.use_kernels:
        return Route("reference", "the call asks for it")
    if call.is_higher_order:
        return Route("reference", "it is a higher derivative")
    (_, axes, dtype), *_ = signature.result_items
    out = jax.ShapeDtypeStruct(signature.full_shape(axes, call.operands), dtype)
    read = [call.operands[x] for x in signature.without_saved().operands]
    if any(0 in x.shape for x in [out, *read * is_backward]):
        return Route("reference", "the call is empty")
    if xla is not None and not signature.forced_kernels:
        saves = any(name in signature.results for name, *_ in signature.saved_items)
        sm = signature.forced_sm or _extension.gpu().sm
        site = Site(call.operands, out, saves, is_backward, is_fused, sm)
        if faster := xla(site, **signature.options):
            return Route("xla", faster[0], function=faster[1])
    try:
        return Route("kernel", kernels=call.plan().kernels)
    except _extension.NoKernelError as error:
        return Route("reference", str(error), is_fallback=True)
