"""Each training case, computed by the fastest pieces that PyTorch ships.

Attention is FlashAttention-2's or cuDNN's, products are cuBLAS's, and torch.compile fuses the rest.
GELU has the tanh form, as in the forward peers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import torch_peers as forward
from benchmarks import torch_rotary
from benchmarks.cases import Case
from benchmarks.method import Sample
from benchmarks.torch_peers import Program, Tensors, programs, sum_and_normalize, tensor, transposed
from benchmarks.training import cases, checks
from benchmarks.training.cases import RATE, TABLES, Arrays

_compiled = torch.compile(dynamic=False)


def _gradient(
    case: Case,
    name: str,
    function: Callable[..., Tensor],
    cotangent: np.ndarray,
    operands: Arrays,
    *constants: np.ndarray,
) -> Program:
    """`function(*constants, **operands)`, and the gradients of the operands.

    Weights are transposed to PyTorch's layout. Operands with a slash in their name are not checked.
    """

    @torch.enable_grad()
    def both(cotangent: Tensor, *args: Tensor) -> Tensors:
        # New leaves each time: old ones would tie a CUDA graph to the stream of their first use.
        values = (x.detach().requires_grad_() for x in args[len(constants) :])
        leaves = dict(zip(operands, values, strict=True))
        out = function(*args[: len(constants)], **leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), cotangent)
        return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))

    def sample(outputs: Tensors) -> Sample:
        checked = {field: transposed(field, x) for field, x in outputs.items() if "/" not in field}
        return checks.sample(case, _on_host(checked), name)

    leaves = (transposed(field, tensor(x)).contiguous() for field, x in operands.items())
    return Program(name, both, (tensor(cotangent), *map(tensor, constants), *leaves), sample)


def _on_host(tensors: Tensors) -> Arrays:
    return {name: x.float().cpu().numpy() for name, x in tensors.items()}


@_compiled
def _drop_and_normalize(
    x: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor
) -> Tensor:
    return sum_and_normalize(gamma, beta, functional.dropout(x + bias, RATE), residual)


@_compiled
def _embed(*ids: Tensor, gamma: Tensor, beta: Tensor, **tables: Tensor) -> Tensor:
    rows = [functional.embedding(i, tables[name]) for i, name in zip(ids, TABLES, strict=True)]
    return sum_and_normalize(gamma.float(), beta.float(), *rows).bfloat16()


@_compiled
def _dense_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias), approximate="tanh")


@programs.register
def _packed_attention(case: cases.AttentionGrad) -> Iterator[Program]:
    """With three operands, since joining their gradients into one would take a copy."""

    def program(name: str, kind: Callable[..., Callable[..., Tensor]]) -> Program:
        attend = kind(case.batch, case.dropout_rate)
        args = case.cotangent(), case.operands()
        return _gradient(case, name, lambda query, key, value: attend(query, key, value), *args)

    yield program("flash2", forward.flash_attention)
    if case.batch.is_full:
        yield program("torch_cudnn", forward.cudnn_attention)


@programs.register
def _dropout_norm(case: cases.DropoutNorm) -> Iterator[Program]:
    yield Program(
        "torch",
        _drop_and_normalize,
        tuple(map(tensor, case.inputs())),
        lambda out: checks.sample(case, _on_host({"out": out}), "torch"),
    )


@programs.register
def _dropout_norm_grad(case: cases.DropoutNormGrad) -> Iterator[Program]:
    yield _gradient(case, "torch", _drop_and_normalize, case.cotangent(), case.operands())


@programs.register
def _embedding(case: cases.EmbeddingGrad) -> Iterator[Program]:
    ids = (x.astype(np.int64) for x in case.ids())
    yield _gradient(case, "torch", _embed, case.cotangent(), case.operands(), *ids)


@programs.register
def _linear(case: cases.LinearGrad) -> Iterator[Program]:
    functions: dict[str, Any] = {
        "bias": functional.linear,
        "gelu": _dense_gelu,
        "norm": forward.dense_norm,
    }
    project = functions[case.epilogue]
    yield _gradient(
        case, "torch", lambda **p: project(*p.values()), case.cotangent(), case.operands()
    )


@_compiled
def _after_lookup(
    words: Tensor, places: Tensor, gamma: Tensor, beta: Tensor, rate: float
) -> Tensor:
    return functional.dropout(sum_and_normalize(gamma, beta, words, places), rate).bfloat16()


@_compiled
def _after_attention(context: Tensor, x: Tensor, p: Tensors, rate: float) -> Tensor:
    p = {name: array.bfloat16() for name, array in p.items()}
    update = functional.dropout(functional.linear(context, p["out_weight"], p["out_bias"]), rate)
    x = sum_and_normalize(p["attention_gamma"], p["attention_beta"], update, x)
    inner = functional.gelu(functional.linear(x, p["up_weight"], p["up_bias"]), approximate="tanh")
    update = functional.dropout(functional.linear(inner, p["down_weight"], p["down_bias"]), rate)
    return sum_and_normalize(p["output_gamma"], p["output_beta"], update, x)


def _bert(case: cases.Train) -> Callable[[Tensor, Tensors, Sequence[Tensors]], Tensor]:
    attend, positions = forward.fastest_attention(case.batch), forward.position_ids(case.batch)
    by_head, rate = (-1, 3, case.size.heads, case.size.head_width), case.dropout_rate

    def encode(ids: Tensor, p: Tensors, layers: Sequence[Tensors]) -> Tensor:
        words = functional.embedding(ids, p["word_table"])
        places = functional.embedding(positions, p["position_table"] + p["type_table"][0])
        x = _after_lookup(words, places, p["gamma"], p["beta"], rate)
        for layer in map(dict, layers):
            projection = (layer.pop(name).bfloat16() for name in ("qkv_weight", "qkv_bias"))
            qkv = functional.linear(x, *projection).view(by_head)
            x = _after_attention(attend(qkv).flatten(1), x, layer, rate)
        return x

    return encode


@programs.register
def _train(case: cases.Train) -> Iterator[Program]:
    model = (torch_rotary.encoder if case.size.family else _bert)(case)
    embedding, stacked = case.embedding(), case.layers()
    prefixes = ["", *(f"{index}/" for index in range(1, case.size.layers))]

    def encode(ids: Tensor, **p: Tensor) -> Tensor:
        layers = [{name: p[prefix + name] for name in stacked} for prefix in prefixes]
        return model(ids, {name: p[name] for name in embedding}, layers)

    parameters = dict(embedding)
    for index, prefix in enumerate(prefixes):
        parameters |= {prefix + name: x[index] for name, x in stacked.items()}
    ids = case.input_ids().astype(np.int64)
    yield _gradient(case, "expert_torch", encode, case.cotangent(), parameters, ids)
