"""The pre-norm families in hand-tuned PyTorch, for inference and training.

Tokens are packed, attention is FlashAttention-2, and torch.compile gets all that lies between two
attentions. Parameters are rounded to bfloat16 inside the compiled pieces, if they are wider.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import cases
from benchmarks.architectures import Size
from benchmarks.torch_peers import Tensors, flash_attention, position_ids

# The cosines and sines of each token, `[tokens, 1, head_size / 2]`.
Rotation = tuple[Tensor, Tensor]


def _norm(x: Tensor, gamma: Tensor, size: Size) -> Tensor:
    normalize = functional.rms_norm if size.family.norm == "rms" else functional.layer_norm
    return normalize(x, gamma.shape, gamma.to(x.dtype), eps=size.family.epsilon)


def _dense(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight.bfloat16())


def _qkv(x: Tensor, p: Tensors, rotation: Rotation, size: Size) -> tuple[Tensor, ...]:
    def rotated(heads: Tensor, index: int) -> Tensor:
        heads = _norm(heads, p["head_gamma"][index], size) if size.family.head_norm else heads
        (low, high), (cos, sin) = heads.chunk(2, -1), rotation
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).bfloat16()

    heads = _dense(x, p["qkv_weight"]).unflatten(1, (-1, size.head_width))
    query, key, value = heads.split(size.qkv_heads, 1)
    return rotated(query, 0), rotated(key, 1), value


def _finish(residual: Tensor, context: Tensor, p: Tensors, size: Size) -> tuple[Tensor, Tensor]:
    """The residual after the layer, and its norm for whatever follows."""
    residual = residual + _dense(context.flatten(1), p["out_weight"])
    gate, value = _dense(_norm(residual, p["attention_gamma"], size), p["up_weight"]).chunk(2, -1)
    activate = getattr(functional, size.family.activation)
    residual = residual + _dense(activate(gate) * value, p["down_weight"])
    return residual, _norm(residual, p["output_gamma"], size)


@torch.compile(dynamic=False)
def _first(
    ids: Tensor, embedding: Tensors, p: Tensors, rotation: Rotation, size: Size
) -> tuple[Tensor, ...]:
    words = functional.embedding(ids, embedding["word_table"])
    x = _norm(words, embedding["gamma"], size).bfloat16()
    return x if size.family.norms_embedding else words.bfloat16(), *_qkv(x, p, rotation, size)


@torch.compile(dynamic=False)
def _between(
    residual: Tensor,
    context: Tensor,
    p: Tensors,
    following: Tensors,
    rotation: Rotation,
    size: Size,
) -> tuple[Tensor, ...]:
    residual, x = _finish(residual, context, p, size)
    return residual, *_qkv(x, following, rotation, size)


@torch.compile(dynamic=False)
def _last(residual: Tensor, context: Tensor, p: Tensors, size: Size) -> Tensor:
    return _finish(residual, context, p, size)[1]


def encoder(case: cases.Encoder) -> Callable[[Tensor, Tensors, Sequence[Tensors]], Tensor]:
    """A function of the ids, the embedding's parameters and each layer's."""
    family, positions = case.size.family, position_ids(case.batch)
    size = case.size._replace(layers=0)  # So that any depth compiles the same pieces.
    exponents = torch.arange(0, size.head_width, 2, device=positions.device) / size.head_width
    kinds = []
    for theta, window in family.attention:
        angles = positions[:, None, None] / theta**exponents
        attend = flash_attention(case.batch, is_causal=family.is_causal, window=window)
        kinds.append(((angles.cos(), angles.sin()), attend))

    def encode(ids: Tensor, embedding: Tensors, layers: Sequence[Tensors]) -> Tensor:
        turns = itertools.cycle(kinds)
        rotation, attend = next(turns)
        residual, *qkv = _first(ids, embedding, layers[0], rotation, size)
        for p, following in itertools.pairwise(layers):
            context = attend(*qkv)
            rotation, attend = next(turns)
            residual, *qkv = _between(residual, context, p, following, rotation, size)
        return _last(residual, attend(*qkv), layers[-1], size)

    return encode
