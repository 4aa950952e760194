"""Each training case, computed by jax_fused_bert."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jax_fused_bert as fb
from benchmarks import equinox_model
from benchmarks.jax_runner import Program
from benchmarks.ours import model_of, programs
from benchmarks.training import cases, checks, gradient
from benchmarks.training.cases import KEY, QKV, RATE, TABLES, Arrays


@programs.register
def _packed_attention(case: cases.AttentionGrad) -> Iterator[Program]:
    def attend(qkv: jax.Array, cu_seqlens: jax.Array, key: jax.Array) -> jax.Array:
        dropout = {"dropout_rate": case.dropout_rate, "dropout_key": key}
        return fb.packed_attention(qkv, cu_seqlens, max_seqlen=case.batch.longest, **dropout)

    def named(qkv: np.ndarray) -> Arrays:
        return dict(zip(QKV, qkv.swapaxes(0, 1), strict=True))

    args = case.cotangent(), case.qkv(), case.batch.cu_seqlens, KEY
    yield gradient.program(case, "ours", attend, *args, named=named)


@programs.register
def _padded_attention(case: cases.PaddedAttentionGrad) -> Iterator[Program]:
    def attend(p: Any, mask: jax.Array | None) -> jax.Array:
        return fb.dot_product_attention(*(p[name] for name in QKV), mask=mask)

    mask = {"mask": case.batch.mask[:, None, None, :], "none": None}[case.padding]
    args = case.cotangent(), case.operands(), mask
    yield gradient.program(case, "ours", attend, *args, padded=case.batch)


def _drop_and_normalize(p: Any, key: jax.Array) -> jax.Array:
    return fb.layer_norm(**p, dropout_rate=RATE, dropout_key=key)


@programs.register
def _dropout_norm(case: cases.DropoutNorm) -> Iterator[Program]:
    yield Program(
        "ours",
        _drop_and_normalize,
        (case.operands(), KEY),
        sample=lambda out: checks.sample(case, {"out": out}, "ours"),
    )


@programs.register
def _dropout_norm_grad(case: cases.DropoutNormGrad) -> Iterator[Program]:
    args = case.cotangent(), case.operands(), KEY
    yield gradient.program(case, "ours", _drop_and_normalize, *args)


@programs.register
def _embedding(case: cases.EmbeddingGrad) -> Iterator[Program]:
    def embed(p: Any, ids: list[jax.Array]) -> jax.Array:
        tables = [p[name] for name in TABLES]
        return fb.embedding_layer_norm(tables, ids, p["gamma"], p["beta"], out_dtype=case.dtype)

    yield gradient.program(case, "ours", embed, case.cotangent(), case.operands(), case.ids())


@programs.register
def _linear(case: cases.LinearGrad) -> Iterator[Program]:
    def project(p: Any) -> jax.Array:
        epilogue: dict[str, Any] = {"activation": "gelu"} if case.epilogue == "gelu" else {}
        if case.epilogue == "norm":
            epilogue = {"residual": p["residual"], "norm": (p["gamma"], p["beta"])}
        return fb.linear(p["x"], p["weight"], p["bias"], **epilogue)

    yield gradient.program(case, "ours", project, case.cotangent(), case.operands())


@programs.register
def _train(case: cases.Train) -> Iterator[Program]:
    batch, ids, cotangent = case.batch, case.input_ids(), case.cotangent()

    def model(attention_rate: float = 0.0) -> fb.Bert:
        rate = case.dropout_rate
        return model_of(case, hidden_dropout_prob=rate, attention_probs_dropout_prob=attention_rate)

    def packed(model: fb.Bert, ids: Any, cu_seqlens: Any, key: Any, remat: bool = False) -> Any:
        options = {"max_seqlen": batch.longest, "dropout_key": key, "remat": remat}
        return model.packed(ids, cu_seqlens, **options).last_hidden_state

    def padded(model: fb.Bert, ids: Any, mask: Any, key: Any) -> jax.Array:
        return model(ids, mask, dropout_key=key).last_hidden_state

    def named(model: Any) -> Arrays:
        embedding = {name: getattr(model.embeddings, name) for name in case.embedding()}
        return embedding | {name: getattr(model.layers, name)[0] for name in case.layers()}

    program = functools.partial(gradient.program, case, named=named)
    plain, inputs = model(), (ids, batch.cu_seqlens, KEY)
    yield program("ours", packed, cotangent, plain, *inputs)
    padded_inputs = batch.pad(ids), batch.mask.astype(np.int32), KEY
    yield program("ours_padded", padded, batch.pad(cotangent), plain, *padded_inputs, padded=batch)
    remat = functools.partial(packed, remat=True)
    yield program("ours_remat", remat, cotangent, plain, *inputs, masks="ours")
    if case.size.family:
        return
    own = functools.partial(equinox_model.Encoder.__call__, rate=case.dropout_rate)
    yield gradient.program(
        case,
        "ours_equinox",
        own,
        cotangent,
        equinox_model.Encoder.of(case),
        *inputs,
        named=lambda model: (
            model.embedding | {name: x[0] for name, x in model.blocks.arrays.items()}
        ),
    )
    if case.dropout_rate:
        yield program("ours_attention_dropout", packed, cotangent, model(RATE), *inputs)
