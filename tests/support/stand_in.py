"""Sends ops on the CPU through their custom calls, to handlers that compute the oracles.

The references cannot show what XLA does with a custom call, such as gathering its operands, nor
whether a backward call gets what its forward call saved and has its gradients summed.
"""

import collections
import contextlib
import ctypes
import functools
import json
import math
import os
import shlex
import subprocess
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

import jax_fused_bert as fb
from jax_fused_bert import _extension
from jax_fused_bert._primitive.op import OPS
from jax_fused_bert.ops.encoder_layer import DROPOUT_SITES
from jax_fused_bert.ops.layers import Layers
from support import gradient_oracles, oracles
from support.gradient_oracles import Dropout, Formulas, sum_to
from support.subjects import encoder_layer_formula, unpack_formula

_SCRATCH_BYTES = 16
_DTYPES = {"PRED": "?", "S8": "i1", "U8": "u1", "S32": "i4", "U32": "u4"}
_DTYPES |= {"F16": "f2", "BF16": "bfloat16", "F32": "f4", "F64": "f8"}
_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)

# Part of jit's cache key, so that no program is shared with tests of the references.
_enabled = jax.make_user_context(False)
_calls = []


@contextlib.contextmanager
def enabled():
    """Yields a list that gains each executed call, as its buffers' shapes by name."""
    _install()
    _calls.clear()
    plan = _extension.Plan(("stand_in",), _SCRATCH_BYTES)
    with _enabled(True), mock.patch.object(_extension, "plan", return_value=plan):
        yield _calls


@functools.cache
def _install():
    """Registers the handlers and their lowerings. The cache keeps the handlers alive."""
    library, handlers = _compile(), []
    library.Handle.argtypes, library.Handle.restype = [ctypes.c_void_p, _Callback], ctypes.c_void_p
    for primitive, op in OPS.items():
        name = op.name + "_backward" * (primitive is op.vjp_p)
        callback = _Callback(functools.partial(_guarded, _FORMULAS[name]))
        handlers.append(_Handler(lambda frame, callback=callback: library.Handle(frame, callback)))
        target = _extension.target(name)
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handlers[-1]), platform="cpu")
        if _extension.native is None:
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
        mlir.register_lowering(primitive, functools.partial(_lower, op), platform="cpu")
    return handlers


def _compile():
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cc"), Path(folder, "stand_in.so")
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def _lower(op, *args, **params):
    return (op.lower_kernel if _enabled.value else op.lower_reference)(*args, **params)


def _guarded(formula, description):
    try:
        _handle(formula, **json.loads(description))
    except Exception:
        traceback.print_exc()
        return False
    return True


def _view(address, dtype, *shape):
    dtype = np.dtype(_DTYPES[dtype])
    size = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, (ctypes.c_byte * size).from_address(address))


def _handle(
    formula, *, memory, inputs, buffers, forced_kernels, tf32=None, length_limit=0, **options
):
    *arrays, scratch = (_view(*description) for description in memory)
    named = list(zip(buffers.split(","), arrays, strict=True))
    _calls.append({name: array.shape for name, array in named})
    arrays, results = dict(named[:inputs]), dict(named[inputs:])
    is_backward = "d_out" in arrays
    pieces, groups, *shape = (arrays["d_out"] if is_backward else results["out"]).shape
    assert scratch.shape == (pieces, _SCRATCH_BYTES)
    assert all(x.shape[:2] in [(pieces, 1), (pieces, groups)] for _, x in named)
    sums = {name: np.zeros(result.shape) for name, result in results.items()}
    for piece, group in np.ndindex(pieces, groups):
        operands = {name: _wide(x[piece, group % x.shape[1]]) for name, x in arrays.items()}
        # Unevenly sharded calls are padded with pieces that hold anything.
        with np.errstate(all="ignore"):
            answers = formula(_Group(group, tuple(shape)), **operands, **options)
            for name, total in sums.items():
                answer = sum_to(total.shape[2:], answers[name]) if is_backward else answers[name]
                total[piece, group % total.shape[1]] += answer
    for name, result in results.items():
        result[...] = sums[name]


def _wide(x):
    return oracles.wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


class _Group(NamedTuple):
    """A group's place in its piece, and the shape of its first result."""

    index: int
    shape: tuple

    def formulas(self, numbered, arguments):
        """Takes dropout out of `arguments`. `numbered` is the shape of what has numbers."""
        number = arguments.pop("number", None)
        if (numbers := arguments.pop("numbers", None)) and number is None:
            count = math.prod(numbered)
            number = (self.index * count + np.arange(count).reshape(numbered)) % numbers
        given = (arguments.pop(f"dropout_{name}", None) for name in ("rate", "seed", "mask"))
        return Formulas(dropout=Dropout(*given, number))


def _forward(formula):
    return lambda group, **arguments: formula(group, np.zeros(group.shape), **arguments)[0]


def _backward(formula):
    def handle(group, d_out, **arguments):
        saved = [name for name in arguments if name.startswith("saved_")]
        saved = {name.removeprefix("saved_"): arguments.pop(name) for name in saved}
        results, gradients = formula(group, d_out, **arguments)
        # The formulas need nothing that was saved, but a kernel would go wrong without it.
        intact = all(np.allclose(x, results[n], 2**-6, 1e-4, True) for n, x in saved.items())
        return {f"d_{name}": x if intact else x * np.nan for name, x in gradients.items()}

    return handle


def _plain(formula):
    return lambda group, **arguments: formula(**arguments)


def _fingerprint(out):
    """Stands for a saved array that only the kernels define."""
    return np.abs(out).mean()


def _layer_norm(group, d_out, interleaved, d_sum=0, **arguments):
    assert not interleaved
    formulas = group.formulas(group.shape[:-1], arguments)
    (out, total), gradients = formulas.layer_norm((d_out, d_sum), **arguments)
    return {"out": out, "sum": total}, gradients


def _embedding(group, d_out, tables, token_count=None, **arguments):
    formulas = group.formulas(group.shape[:-1], arguments)
    tables, ids = ([arguments.pop(f"{x}[{i}]") for i in range(tables)] for x in ("tables", "ids"))
    real = np.arange(len(d_out)) < (len(d_out) if token_count is None else token_count)
    ids, d_out = [np.where(real, index, 0) for index in ids], np.where(real[:, None], d_out, 0)
    (out,), gradients = formulas.embedding_layer_norm((d_out,), tables, ids, **arguments)
    return {"out": np.where(real[:, None], out, np.nan)}, gradients


def _linear(group, d_out, activation, gamma=None, beta=None, **arguments):
    arguments["activation"] = None if activation == "none" else activation
    arguments["norm"] = None if gamma is None else (gamma, beta)
    if "x_scale" in arguments:
        return _int8_linear(**arguments), {}
    (out,), gradients = Formulas().linear((d_out,), **arguments)
    if gamma is not None:
        gradients |= {"gamma": gradients["norm[0]"], "beta": gradients["norm[1]"]}
    # Any array that follows its rows will do for what is saved.
    product = arguments["x"] @ arguments["weight"]
    return {"out": out, "slopes": product, "activated": -product}, gradients


def _int8_linear(x, x_scale, weight, weight_scale, out_dtype, float_dtype, rotate, **arguments):
    """With an 8-bit result that has a scale for each row."""
    x, weight = fb.Quantized(x, x_scale), fb.Quantized(weight, weight_scale, axis=-2)
    return _quantize(oracles.linear(x, weight, **arguments), out_dtype, float_dtype, rotate)


def _quantize(x, out_dtype, float_dtype, rotate):
    y, dtype = oracles.rotate(x) if rotate else x, np.dtype(out_dtype)
    scale = oracles.largest_fits(y, dtype)
    return {"out": oracles.round_to(y / scale[:, None], dtype), "row_scales": scale}


def _gemm(**arguments):
    return {"out": oracles.gemm(**arguments)}


def _packed_attention(group, d_out, layout, window_left, window_right, max_seqlen, **arguments):
    formulas, separate = (
        group.formulas((), arguments),
        ["query", "key", "value"] * (layout == "TNH"),
    )
    arguments |= {"qkv": list(map(arguments.pop, separate))} if separate else {"layout": layout}
    window = window_left, window_right
    (out,), gradients = formulas.packed_attention((d_out,), **arguments, local_window_size=window)
    gradients |= {name: gradients[f"qkv[{i}]"] for i, name in enumerate(separate)}
    return {"out": out, "statistics": _fingerprint(out)}, gradients


def _padded_attention(group, d_out, layout, window_left, window_right, key_mask=None, **arguments):
    formulas = group.formulas(group.shape[1:2] if "B" in layout else (), arguments)
    arguments["local_window_size"], results = (window_left, window_right), {}
    if "qkv" in arguments:
        layout, batch = layout.replace("T", "S"), ... if "B" in layout else None
        arguments |= {"qkv": arguments["qkv"][batch], "layout": "B" * (batch is None) + layout}
        (out,), gradients = formulas.padded_attention(
            (d_out[batch],), key_mask=key_mask, **arguments
        )
        out = out.reshape(d_out.shape)
    else:
        if key_mask is not None:
            arguments["mask"] = oracles.unpack_key_mask(key_mask, len(arguments["key"]))
        arguments["scale"] = arguments.pop("traced_scale", arguments["scale"])
        (out,), gradients = formulas.dot_product_attention((d_out,), **arguments)
        gradients["traced_scale"] = gradients["scale"]
        results["lse"] = oracles.dot_product_attention(**arguments, return_residual=True)[1]
    return results | {"out": out, "statistics": _fingerprint(out)}, gradients


def _encoder_layer(x, cu_seqlens, index, max_seqlen, zero_spare_rows, **options):
    layers = Layers._make(map(options.pop, Layers._fields))
    out = encoder_layer_formula(x, cu_seqlens, layers, index, **options)
    out[cu_seqlens[-1] :] = 0 if zero_spare_rows else np.nan
    return {"out": out}


def _encoder(group, d_out, x, cu_seqlens, remat, max_seqlen, dropout_seeds=None, **options):
    names = [name for name in (*Layers._fields, "relative_bias") if name in options]
    stacks = {name: options.pop(f"rounded_{name}", options.pop(name)) for name in names}
    rates = [options.pop(f"{site}_rate") for site in DROPOUT_SITES]
    arguments = x, cu_seqlens, stacks, rates, dropout_seeds
    (out,), gradients = gradient_oracles.encoder((d_out,), *arguments, **options)
    return collections.defaultdict(lambda: _fingerprint(out), out=out), gradients


# Each gives an op's results and gradients for one group, from the cotangent of its first result and
# its buffers and options by their names in the custom call.
_WITH_BACKWARD = {
    "layer_norm": _layer_norm,
    "embedding_layer_norm": _embedding,
    "linear": _linear,
    "packed_attention": _packed_attention,
    "padded_attention": _padded_attention,
    "encoder": _encoder,
}
_FORMULAS = {
    **{name: _forward(formula) for name, formula in _WITH_BACKWARD.items()},
    **{f"{name}_backward": _backward(formula) for name, formula in _WITH_BACKWARD.items()},
    "quantize": _plain(_quantize),
    "gemm": _plain(_gemm),
    "encoder_layer": _plain(_encoder_layer),
    "unpack": _plain(lambda **arrays: {"out": unpack_formula(**arrays)}),
}
