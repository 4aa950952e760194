"""Each case, computed by jax_fused_bert."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from benchmarks import cases
from benchmarks.jax_runner import Program

# The tables of the registry whose rows compete for each kind of case.
_TABLES = {
    cases.PackedAttention: ["attention"],
    cases.PaddedAttention: ["attention"],
    cases.LayerNorm: ["layer_norm"],
    cases.Embedding: ["embedding"],
    cases.Linear: ["gemm"],
    cases.Encoder: ["attention", "gemm"],
}


def each_kernel(case: cases.Case, program: Program) -> Iterator[Program]:
    """`program` with each kernel forced in turn. Those that cannot run it fail to compile."""

    def forced(kernel: str, *args: Any) -> jax.Array:
        with fb.force_kernel(kernel):
            return program.function(*args)

    for kernel in fb.list_kernels():
        if kernel.op in _TABLES[type(case)] and "bfloat16" in kernel.dtypes:
            yield program._replace(
                name=kernel.name, function=functools.partial(forced, kernel.name)
            )


def kernels(program: Program) -> list[str]:
    used = fb.kernels_used(program.function, *program.args)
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
    def fused(x: Any, weight: Any, bias: Any, residual: Any, *norm: Any) -> jax.Array:
        return fb.linear(x, weight, bias, residual=residual, norm=norm)

    def split(x: Any, weight: Any, bias: Any, *rest: Any) -> jax.Array:
        return _add_and_normalize(fb.linear(x, weight, bias), None, *rest)

    if case.epilogue == "norm":
        yield Program("ours", fused, case.inputs())
        yield Program("ours_split", split, case.inputs())
    else:
        activation = "gelu" if case.epilogue == "gelu" else None
        yield Program("ours", functools.partial(fb.linear, activation=activation), case.inputs())


@programs.register
def _encoder(case: cases.Encoder) -> Iterator[Program]:
    batch, model, ids = case.batch, _model(case), case.input_ids()

    def packed(model: fb.Bert, ids: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
        return model.packed(ids, cu_seqlens, max_seqlen=batch.longest).last_hidden_state

    def padded(model: fb.Bert, ids: jax.Array, mask: jax.Array) -> jax.Array:
        return model(ids, mask).last_hidden_state

    yield Program("ours", packed, (model, ids, batch.cu_seqlens))
    yield Program(
        "ours_padded", padded, (model, batch.pad(ids), batch.mask.astype(np.int32)), batch
    )


def _model(case: cases.Encoder) -> fb.Bert:
    """A model that holds the case's parameters, with none drawn on the device."""
    config = fb.BertConfig(
        vocab_size=cases.VOCABULARY,
        hidden_size=case.size.width,
        num_attention_heads=case.size.heads,
        intermediate_size=case.size.inner,
        num_hidden_layers=case.size.layers,
    )
    skeleton = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0), dtype=jnp.bfloat16))
    arrays = case.embedding() | case.layers()
    return jax.tree.map_with_path(lambda path, _: arrays[path[-1].name], skeleton)
