"""Sends ops on the CPU through their custom calls, to handlers that compute the oracles.

The references cannot show what XLA does with a custom call, such as gathering its operands.
"""

import contextlib
import ctypes
import functools
import json
import os
import shlex
import subprocess
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import oracles
from jax.interpreters import mlir
from subjects import encoder_layer_formula, unpack_formula

import jax_fused_bert as fb
from jax_fused_bert import _extension
from jax_fused_bert._primitive.op import OPS
from jax_fused_bert.ops.encoder_layer import Layers

_SCRATCH_BYTES = 16
_DTYPES = {"PRED": "?", "S8": "i1", "U8": "u1", "S32": "i4", "U32": "u4", "F32": "f4", "F64": "f8"}
_RESULTS = "out", "sum", "lse", "row_scales"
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
        callback = _Callback(functools.partial(_guarded, _FORMULAS[op.name]))
        handlers.append(_Handler(lambda frame, callback=callback: library.Handle(frame, callback)))
        target = _extension.target(op.name)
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


def _handle(formula, *, memory, buffers, forced_kernels, tf32=None, **options):
    *arrays, scratch = (_view(*description) for description in memory)
    arrays = dict(zip(buffers.split(","), arrays, strict=True))
    _calls.append({name: array.shape for name, array in arrays.items()})
    results = {name: arrays.pop(name) for name in _RESULTS if name in arrays}
    pieces, groups = results["out"].shape[:2]
    assert scratch.shape == (pieces, _SCRATCH_BYTES)
    assert all(x.shape[:2] in [(pieces, 1), (pieces, groups)] for x in arrays.values())
    for piece, group in np.ndindex(pieces, groups):
        operands = {name: x[piece, group % x.shape[1]] for name, x in arrays.items()}
        # Unevenly sharded calls are padded with pieces that hold anything.
        with np.errstate(all="ignore"):
            answers = formula(**operands, **options)
        for name, result in results.items():
            result[piece, group] = answers[name]


def _layer_norm(interleaved, **arguments):
    assert not interleaved
    return dict(zip(("out", "sum"), oracles.layer_norm(**arguments, return_sum=True), strict=True))


def _embedding(tables, gamma, beta, epsilon, **arrays):
    tables, ids = ([arrays[f"{name}[{i}]"] for i in range(tables)] for name in ("tables", "ids"))
    return {"out": oracles.embedding_layer_norm(tables, ids, gamma, beta, epsilon=epsilon)}


def _linear(activation, gamma=None, beta=None, **arguments):
    if "x_scale" in arguments:
        return _int8_linear(activation=activation, gamma=gamma, beta=beta, **arguments)
    activation = None if activation == "none" else activation
    norm = None if gamma is None else (gamma, beta)
    return {"out": oracles.linear(**arguments, activation=activation, norm=norm)}


def _int8_linear(x, x_scale, weight, weight_scale, out_dtype, float_dtype, rotate, **arguments):
    """With an 8-bit result that has a scale for each row."""
    x, weight = fb.Quantized(x, x_scale), fb.Quantized(weight, weight_scale, axis=-2)
    return _quantize(
        _linear(x=x, weight=weight, **arguments)["out"], out_dtype, float_dtype, rotate
    )


def _quantize(x, out_dtype, float_dtype, rotate):
    y, dtype = oracles.rotate(x) if rotate else x, np.dtype(out_dtype)
    scale = oracles.largest_fits(y, dtype)
    return {"out": oracles.round_to(y / scale[:, None], dtype), "row_scales": scale}


def _gemm(**arguments):
    return {"out": oracles.gemm(**arguments)}


def _packed_attention(window_left, window_right, **arguments):
    window = window_left, window_right
    return {"out": oracles.packed_attention(**arguments, local_window_size=window)}


def _padded_attention(layout, window_left, window_right, key_mask=None, **arguments):
    arguments["local_window_size"] = window_left, window_right
    if "qkv" in arguments:
        layout = layout.replace("T", "S")
        if "B" in layout:
            return {"out": oracles.padded_attention(key_mask=key_mask, layout=layout, **arguments)}
        qkv = arguments.pop("qkv")[None]
        return {"out": oracles.padded_attention(qkv, key_mask, layout="B" + layout, **arguments)[0]}
    if key_mask is not None:
        keys = len(arguments["key"])
        arguments["mask"] = np.unpackbits(key_mask.view("u1"), count=keys, bitorder="little") == 1
    out, lse = oracles.dot_product_attention(**arguments, return_residual=True)
    return {"out": out, "lse": lse}


def _encoder_layer(x, cu_seqlens, index, heads, activation, epsilon, **rest):
    layers = Layers._make(rest[name] for name in Layers._fields)
    options = {"heads": heads, "activation": activation, "epsilon": epsilon}
    return {"out": encoder_layer_formula(x, cu_seqlens, layers, index, **options)}


# Each op for one group, from its buffers and options by their names in the custom call.
_FORMULAS = {
    "layer_norm": _layer_norm,
    "embedding_layer_norm": _embedding,
    "quantize": _quantize,
    "linear": _linear,
    "gemm": _gemm,
    "packed_attention": _packed_attention,
    "padded_attention": _padded_attention,
    "encoder_layer": _encoder_layer,
    "unpack": lambda **arrays: {"out": unpack_formula(**arrays)},
}
