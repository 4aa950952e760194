"""Each case, computed by jax_fused_bert."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from benchmarks import cases, data, equinox_model
from benchmarks.jax_runner import Converted, Program, bound
from benchmarks.method import Sample
from jax_fused_bert.bert.recipe import RECIPES

_MODES = {"int8": "int8", "fp8": "float8_e4m3fn"}

# How the names begin of the registry's tables whose rows compete for each kind of case.
_TABLES = {
    cases.PackedAttention: ["attention"],
    cases.PaddedAttention: ["attention"],
    cases.LayerNorm: ["layer_norm"],
    cases.LayerNorm8: ["layer_norm"],
    cases.Embedding: ["embedding"],
    cases.Linear: ["gemm"],
    cases.Encoder: ["attention", "gemm"],
}


def _in_floats(case: cases.Case, program: Program) -> Program:
    """The program that those in 8 bits are compared with."""
    return program._replace(name="ours_bf16" if case.dtype == data.BFLOAT16 else "ours_fp16")


def each_kernel(case: cases.Case, programs: Sequence[Program]) -> Iterator[Program]:
    """The first program and the unpadded 8-bit ones, with each kernel forced in turn.

    Those that a kernel cannot run fail to compile.
    """

    def forced(kernel: str, function: Callable[..., Any], *args: Any) -> Any:
        with fb.force_kernel(kernel):
            return function(*args)

    tables = tuple(op for kind, ops in _TABLES.items() if isinstance(case, kind) for op in ops)
    first, *others = programs
    for program in (first, *(x for x in others if x.dtype and x.padded is None)):
        for kernel in fb.list_kernels():
            # A quantised model's attention stays in floats.
            in_floats = isinstance(case, cases.Encoder) and kernel.op == "attention"
            dtype = case.dtype.name if in_floats else program.dtype or case.dtype.name
            if kernel.op.startswith(tables) and dtype in kernel.dtypes:
                yield program._replace(
                    name=kernel.name + program.name.removeprefix("ours").replace("_", "/", 1),
                    function=functools.partial(forced, kernel.name, program.function),
                )


def kernels(program: Program, types: Sequence[Any]) -> list[str]:
    used = fb.kernels_used(program.function, *types)
    return list(dict.fromkeys(name for names in used.values() for name in names))


@functools.singledispatch
def programs(case: cases.Case) -> Iterator[Program]:
    """Our ways to compute a case. The first is the one that all others are compared with."""
    raise NotImplementedError(type(case))


@programs.register
def _packed_attention(case: cases.PackedAttention) -> Iterator[Program]:
    function = functools.partial(fb.packed_attention, max_seqlen=case.batch.longest)
    yield Program("ours", function, (case.qkv(), case.batch.cu_seqlens))


@programs.register
def _padded_attention(case: cases.PaddedAttention) -> Iterator[Program]:
    batch = case.batch
    padding = {
        "lengths": {"query_seq_lengths": batch.lengths, "key_value_seq_lengths": batch.lengths},
        "mask": {"mask": batch.mask[:, None, None, :]},
        "none": {},
    }[case.padding]

    def attend(qkv: Any, padding: Any) -> jax.Array:
        return fb.dot_product_attention(*qkv, **padding)

    yield Program("ours", attend, (case.inputs(), padding), batch)


def _add_and_normalize(x: Any, bias: Any, residual: Any, gamma: Any, beta: Any) -> jax.Array:
    return fb.layer_norm(x, gamma, beta, bias=bias, residual=residual)


@programs.register
def _layer_norm(case: cases.LayerNorm) -> Iterator[Program]:
    yield Program("ours", _add_and_normalize, case.inputs())


@programs.register
def _embedding(case: cases.Embedding) -> Iterator[Program]:
    yield Program("ours", fb.embedding_layer_norm, case.inputs())


@programs.register
def _linear(case: cases.Linear) -> Iterator[Program]:
    def fused(x: Any, weight: Any, bias: Any, residual: Any, *norm: Any, **output: Any) -> Any:
        return fb.linear(x, weight, bias, residual=residual, norm=norm, **output)

    def split(x: Any, weight: Any, bias: Any, *rest: Any) -> jax.Array:
        return _add_and_normalize(fb.linear(x, weight, bias), None, *rest)

    if case.epilogue == "norm":
        yield Program("ours", fused, case.inputs())
        yield Program("ours_split", split, case.inputs())
    else:
        activation = "gelu" if case.epilogue == "gelu" else None
        # On another GPU's route, a plain product would go to this GPU's cuBLAS.
        count = {"token_count": case.rows} if case.gpu else {}
        yield Program("ours", bound(fb.linear, activation=activation, **count), case.inputs())


@programs.register
def _encoder(case: cases.Encoder) -> Iterator[Program]:
    batch, model, ids = case.batch, model_of(case), case.input_ids()

    def packed(model: fb.Bert, ids: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
        return model.packed(ids, cu_seqlens, max_seqlen=batch.longest).last_hidden_state

    def padded(model: fb.Bert, ids: jax.Array, mask: jax.Array) -> jax.Array:
        return model(ids, mask).last_hidden_state

    yield Program("ours", packed, (model, ids, batch.cu_seqlens))
    yield Program(
        "ours_padded", padded, (model, batch.pad(ids), batch.mask.astype(np.int32)), batch
    )
    if not case.size.family:
        own = equinox_model.Encoder.of(case)
        yield Program("ours_equinox", equinox_model.Encoder.__call__, (own, ids, batch.cu_seqlens))


@programs.register
def _spare_encoder(case: cases.SpareEncoder) -> Iterator[Program]:
    packed, tokens = next(_encoder(case)), case.batch.tokens
    model, ids, cu_seqlens = packed.args
    for rows in case.buffers:
        yield packed._replace(
            name=f"ours_in_{rows}",
            args=(model, np.pad(ids, (0, rows - tokens)), cu_seqlens),
            sample=lambda out: Sample.of({"out": out[:tokens]}),
        )


def _rounded(model: fb.Bert, mode: str) -> fb.Bert:
    """`model.quantize(mode)` without its check, which would take most of the set-up's time."""
    return dataclasses.replace(model, layers=RECIPES[np.dtype(_MODES[mode])].quantize(model.layers))


@programs.register
def _encoder8(case: cases.Encoder8) -> Iterator[Program]:
    def quantized(program: Program, mode: str) -> Program:
        model, *rest = program.args
        return program._replace(
            name=program.name.replace("ours", f"ours_{mode}"),
            args=(Converted(bound(_rounded, mode=mode), model), *rest),
            dtype=_MODES[mode],
        )

    packed, padded, *_ = _encoder(case)
    yield from (quantized(packed, mode) for mode in _MODES)
    yield _in_floats(case, packed)
    yield quantized(padded, "int8")


def _computed(result: Any) -> Any:
    """An op's result without a static scale, which XLA would have to copy out of the program."""

    def strip(x: Any) -> Any:
        return x.values if isinstance(x, fb.Quantized) and not jnp.ndim(x.scale) else x

    return tuple(map(strip, result)) if isinstance(result, tuple) else strip(result)


def _decode(result: Any, scale: float = 1.0, interleaved: bool = False) -> jax.Array:
    """The floats that the first array of a `_computed` result stands for."""
    x = result[0] if isinstance(result, tuple) else result
    if not isinstance(x, fb.Quantized) and x.dtype.itemsize == 1:
        x = fb.Quantized(x, scale)
    return fb.dequantize(fb.deinterleave(x, token_axis=0) if interleaved else x, jnp.float32)


def _int8_layouts(
    case: cases.Case,
    op: Callable[..., Any],
    values: Sequence[np.ndarray],
    rest: Sequence[Any],
    out_scale: float,
) -> Iterator[Program]:
    """`op(*values, *rest)` with int8 in and out, in the plain and the interleaved layout."""

    def call(*args: Any, **layout: str) -> jax.Array:
        return _computed(op(*args, out_scale=out_scale, **layout))

    plain = [fb.Quantized(x, np.array(data.INT8_SCALE, np.float32), case.dtype) for x in values]
    yield Program(
        "ours_int8", call, (*plain, *rest), dtype="int8", decode=bound(_decode, scale=out_scale)
    )
    yield Program(
        "ours_interleaved",
        functools.partial(call, layout="interleaved"),
        (*(Converted(bound(fb.interleave, token_axis=0), x) for x in plain), *rest),
        dtype="int8",
        decode=bound(_decode, scale=out_scale, interleaved=True),
    )


@programs.register
def _packed_attention8(case: cases.PackedAttention8) -> Iterator[Program]:
    (floats,) = _packed_attention(case)
    yield from _int8_layouts(
        case, floats.function, [case.int8_qkv()], floats.args[1:], case.out_scale
    )
    yield _in_floats(case, floats)


@programs.register
def _layer_norm8(case: cases.LayerNorm8) -> Iterator[Program]:
    def normalize(x: Any, residual: Any, gamma: Any, beta: Any, **options: Any) -> fb.Quantized:
        return fb.layer_norm(x, gamma, beta, residual=residual, **options)

    *terms, gamma, beta = case.inputs()
    for program in _int8_layouts(case, normalize, terms, (gamma, beta), data.INT8_SCALE):
        yield program._replace(streams=True)


def _as_in_model(mode: str) -> tuple[float | None, bool]:
    """An activation's static scale, if it has one, and whether operands are rotated."""
    return (1.0, False) if mode == "fp8" else (None, True)


def _linear_in(mode: str, case: cases.Linear8, floats: Program) -> Program:
    options: dict[str, Any] = {}
    if case.epilogue != "bias":
        out_scale, rotate = _as_in_model(mode)
        options = {"out_dtype": _MODES[mode], "out_scale": out_scale, "rotate": rotate}
        options["return_unquantized"] = case.epilogue == "norm"
    in_mode = "fp8" if case.follows_attention else mode
    scale, rotate = _as_in_model(in_mode)
    quantize = bound(fb.quantize, dtype=in_mode, rotate=rotate)
    x, weight, *rest = floats.args
    return Program(
        f"ours_{mode}",
        lambda *args: _computed(floats.function(*args, **options)),
        (
            Converted(bound(quantize, scale=scale), x),
            Converted(bound(quantize, axis=0), weight),
            *rest,
        ),
        dtype=_MODES[in_mode],
        decode=_decode if options else None,
    )


@programs.register
def _linear8(case: cases.Linear8) -> Iterator[Program]:
    floats = next(_linear(case))
    yield from (_linear_in(mode, case, floats) for mode in _MODES)
    yield _in_floats(case, floats)


@programs.register
def _quantize(case: cases.Quantize) -> Iterator[Program]:
    def program(name: str, mode: str, **options: Any) -> Program:
        return Program(
            name,
            lambda x: _computed(fb.quantize(x, mode, **options)),
            (case.x(),),
            dtype=_MODES[mode],
            decode=bound(_decode, scale=options.get("scale", 1.0)),
            streams=True,
        )

    yield program("ours_int8", "int8")
    yield program("ours_static", "int8", scale=data.INT8_SCALE)
    yield program("ours_rotated", "int8", rotate=True)
    yield program("ours_fp8", "fp8")


@programs.register
def _interleave(case: cases.Interleave) -> Iterator[Program]:
    program = functools.partial(Program, dtype="int8", streams=True)
    yield program("ours", fb.interleave, (case.x(),), decode=fb.deinterleave)
    yield program("ours_inverse", fb.deinterleave, (Converted(fb.interleave, case.x()),))


def model_of(case: cases.Encoder, **options: Any) -> fb.Bert:
    """A model that holds the case's parameters, with none drawn on the device.

    `options` are further fields of its config.
    """
    config = fb.BertConfig(**case.size.config(), **options)
    skeleton = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0), dtype=case.dtype))
    arrays = case.embedding() | case.layers()
    return jax.tree.map_with_path(lambda path, _: arrays[path[-1].name], skeleton)
