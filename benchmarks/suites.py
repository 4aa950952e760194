"""Every suite by name. Those defined here choose among the cases of inference and training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import cases, data
from benchmarks.architectures import ROTARY_SIZES, SIZES
from benchmarks.cases import BATCHES, Batch, Case, Encoder
from benchmarks.training import cases as training

SUITES = cases.SUITES | training.SUITES
_BY_NAME = {case.name: case for suite in SUITES.values() for case in suite}
_JAX_PEERS = "stock_jax", "cudnn", "xla"


def _variant(name: str, of: str, *contenders: str, **changes: Any) -> Case:
    return replace(_BY_NAME[of], name=name, contenders=contenders, **changes)


def _summary() -> Iterator[Case]:
    """Ours beside stock JAX. They fit a GPU of 8 GB, and have few shapes for XLA to autotune."""

    def row(name: str, of: str, ours: str = "ours", **changes: Any) -> Case:
        return _variant(name, of, ours, *_JAX_PEERS, **changes)

    ragged = Batch.ragged(128, median=28, shortest=4, padded=128)
    yield row("BERT-base, 128 x 128 tokens", "base/full128")
    yield row("BERT-base, 128 sentences padded to 128", "base/full128", "ours_padded", batch=ragged)
    yield row("BERT-base, 1 x 128 tokens", "base/single")
    yield row("BERT-base, 128 x 128 tokens, ours in int8", "base_8bit/full128", "ours_int8")
    yield row("BERT-base, training step, 32 x 128 tokens", "train/batch32")
    yield row("Attention, 64 x 384 tokens", "attention/full384")
    yield row("Attention, 128 sentences", "attention/sentences", batch=ragged)
    yield row("Attention and gradients, 128 x 128 tokens", "attention_grad/full128")
    yield row("Linear, 16384 x 768 x 2304", "linear/qkv")
    yield row("Linear and GELU, 16384 x 768 x 3072", "linear/up_gelu")
    yield row("Linear and norm, 16384 x 3072 x 768", "linear/down_norm")
    yield row("Residual and norm, 16384 x 768", "layer_norm")
    yield row("Embedding and norm, 16384 x 768", "embedding")


def _sm80() -> Iterator[Case]:
    """The ops' peers use only `mma.sync`, like our kernels for sm_80. Stock JAX is unrestricted."""
    ragged = "sentences", "passages"
    names = {
        ("ours", "triton"): ["linear/qkv", "linear/down_norm"],
        ("ours", "flash2"): [
            *(f"attention/{batch}" for batch in (*ragged, "full128", "full384")),
            *(f"attention_grad/{batch}" for batch in (*ragged, "full384")),
        ],
        ("ours", "stock_jax"): ["base/sentences", "base/full128", "train/full128"],
        ("ours_int8", "stock_jax"): ["base_8bit/full128"],
    }
    for contenders, own in names.items():
        yield from (_variant(f"sm80/{name}", name, *contenders, gpu=80) for name in own)


def _sm100() -> Iterator[Case]:
    contenders = "ours_padded", "stock_jax"
    for batch in ("sentences", "full128"):
        yield Encoder(
            f"sm100/{batch}", BATCHES[batch], SIZES["base"], gpu=100, contenders=contenders
        )


def _float32() -> Iterator[Case]:
    for name, of in (("sentences", "base/sentences"), ("train/sentences", "train/sentences")):
        yield _variant(f"float32/{name}", of, "ours", "ours_padded", dtype=data.FLOAT32)


def _latency() -> Iterator[Case]:
    base = [("base", batch) for batch in ("single", *cases.FEW)]
    contenders = "ours", "stock_jax", "expert_torch"
    for size, batch in (*base, ("minilm", "few1"), ("minilm", "few16")):
        own = (BATCHES | cases.FEW)[batch], SIZES[size]
        yield Encoder(f"latency/{size}/{batch}", *own, contenders=contenders)
    for tokens, buffers in ((40, (64, 1024)), (300, (320, 4096))):
        for size in ("minilm", "base"):
            own = Batch.totalling(tokens), SIZES[size], buffers
            yield cases.SpareEncoder(f"spare/{size}/{tokens}", *own, contenders=("ours*",))


def _tokens() -> Iterator[Case]:
    """Few of these counts are multiples of any tile."""
    contenders = "ours_int8", "ours_bf16", "ours_fp16", "expert_torch"
    for name in ("minilm", "base", "large"):
        for tokens in map(round, np.geomspace(16, 8192, 13)):
            own = Batch.totalling(tokens), SIZES[name]
            yield cases.Encoder8(f"tokens/{name}/{tokens}", *own, contenders=contenders)


def _rotary() -> Iterator[Case]:
    batches = BATCHES | {"documents": cases.DOCUMENTS}
    in_floats = "ours", "stock_jax", "expert_torch", "transformers"
    in_8_bits = "ours_int8", "ours_fp8", "ours_bf16", "ours_fp16", "expert_torch"
    for family, suffix, kind, contenders, names in (
        ("modernbert", "", Encoder, in_floats, ("sentences", "passages", "documents", "single")),
        ("modernbert", "_8bit", cases.Encoder8, in_8_bits, ("sentences", "passages")),
        ("qwen3", "", Encoder, in_floats, ("sentences", "documents")),
        ("qwen3", "_8bit", cases.Encoder8, in_8_bits, ("sentences",)),
    ):
        for name in names:
            own = batches[name], ROTARY_SIZES[family]
            yield kind(f"{family}{suffix}/{name}", *own, contenders=contenders)
    own = BATCHES["passages"], ROTARY_SIZES["modernbert"]
    yield training.Train(
        "modernbert_train/passages", *own, dropout_rate=0.0, contenders=("ours", "expert_torch")
    )


SUITES |= {
    "summary": list(_summary()),
    "sm80": list(_sm80()),
    "sm100": list(_sm100()),
    "float32": list(_float32()),
    "rotary": list(_rotary()),
    "latency": list(_latency()),
    "tokens": list(_tokens()),
}
