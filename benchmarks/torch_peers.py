"""Each case, computed by the fastest pieces that PyTorch ships.

They are FlashAttention-2 on packed tokens, cuDNN's attention where there is no padding, cuBLASLt
with GELU (the tanh form, its only one) in the epilogue, and a compiled layer norm.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import cases
from benchmarks.architectures import EPSILON, Size
from benchmarks.method import Sample

Tensors = dict[str, Tensor]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

torch._dynamo.config.recompile_limit = 64  # One for each shape.


class Program(NamedTuple):
    """One way to compute a case.

    Attributes:
      sample: Samples its output, unless that has a row for each real token.
      is_eager: Whether it compiles nothing, and is timed without a CUDA graph.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Tensor, ...]
    sample: Callable[[Any], Sample] | None = None
    is_eager: bool = False


def tensor(array: Any) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(DEVICE)
    return torch.from_numpy(array).to(DEVICE)


def transposed(name: str, x: Tensor) -> Tensor:
    """Converts a weight between our layout and PyTorch's, and leaves other parameters alone."""
    return x.t() if name.endswith("weight") else x


def position_ids(batch: cases.Batch) -> Tensor:
    return tensor(np.ascontiguousarray(batch.mask.nonzero()[1]))


def flash_attention(
    batch: cases.Batch,
    dropout_rate: float = 0.0,
    is_causal: bool = False,
    window: int | None = None,
) -> Callable[..., Tensor]:
    """A function of the query, the key and the value, each `[tokens, heads, head_size]`."""
    offsets, longest = tensor(batch.cu_seqlens), batch.longest
    return lambda *qkv: torch.ops.aten._flash_attention_forward(
        *qkv,
        cum_seq_q=offsets,
        cum_seq_k=offsets,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout_rate,
        is_causal=is_causal,
        return_debug_mask=False,
        window_size_left=window,
        window_size_right=window,
    )[0]


def cudnn_attention(batch: cases.Batch, dropout_rate: float = 0.0) -> Callable[..., Tensor]:
    """As `flash_attention`, for a batch with no padding."""

    def attend(*qkv: Tensor) -> Tensor:
        by_head = [x.unflatten(0, (-1, batch.padded)).transpose(1, 2) for x in qkv]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            context = functional.scaled_dot_product_attention(*by_head, dropout_p=dropout_rate)
        return context.transpose(1, 2).flatten(0, 1)

    return attend


def fastest_attention(batch: cases.Batch) -> Callable[[Tensor], Tensor]:
    """A function of `[tokens, 3, heads, head_size]`."""
    return _stacked((cudnn_attention if batch.is_full else flash_attention)(batch))


def _stacked(attend: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda qkv: attend(*qkv.unbind(1))


def sum_and_normalize(gamma: Tensor, beta: Tensor, first: Tensor, *rest: Tensor) -> Tensor:
    return functional.layer_norm(sum(rest, first), gamma.shape, gamma, beta, EPSILON)


normalize = torch.compile(sum_and_normalize, dynamic=False)


@torch.compile(dynamic=False)
def _embed(gamma: Tensor, beta: Tensor, *tables_then_ids: Tensor) -> Tensor:
    pairs = zip(tables_then_ids[:3], tables_then_ids[3:], strict=True)
    return sum_and_normalize(gamma, beta, *[table[ids] for table, ids in pairs])


def dense_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


def dense_norm(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *norm: Tensor) -> Tensor:
    return normalize(*norm, functional.linear(x, weight, bias), residual)


def _triton_linear(x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
    from benchmarks import triton_peer  # Only PyTorch's builds for CUDA come with Triton.

    y = triton_peer.dense(x, weight, bias)
    if not rest:
        return y
    residual, *norm = rest
    return normalize(*norm, y, residual)


@functools.singledispatch
def programs(case: cases.Case) -> Iterator[Program]:
    """PyTorch's ways to compute a case: none for padded attention, where JAX's cuDNN serves."""
    return iter(())


@programs.register
def _packed_attention(case: cases.PackedAttention) -> Iterator[Program]:
    args = (tensor(case.qkv()),)
    yield Program("flash2", _stacked(flash_attention(case.batch)), args)
    if case.batch.is_full:
        yield Program("torch_cudnn", _stacked(cudnn_attention(case.batch)), args)


@programs.register
def _layer_norm(case: cases.LayerNorm) -> Iterator[Program]:
    *terms, gamma, beta = map(tensor, case.inputs())
    yield Program("torch", normalize, (gamma, beta, *terms))


@programs.register
def _embedding(case: cases.Embedding) -> Iterator[Program]:
    tables, ids, *norm = case.inputs()
    yield Program("torch", _embed, tuple(map(tensor, (*norm, *tables, *ids))))


@programs.register
def _linear(case: cases.Linear) -> Iterator[Program]:
    x, weight, *rest = map(tensor, case.inputs())
    functions: dict[str, Any] = {
        "bias": functional.linear,
        "gelu": dense_gelu,
        "norm": dense_norm,
    }
    yield Program("torch", functions[case.epilogue], (x, weight.t().contiguous(), *rest))
    if case.gpu and case.epilogue != "gelu" and DEVICE == "cuda":
        yield Program("triton", _triton_linear, (x, weight, *rest))


_parameters: dict[tuple[Size, np.dtype], tuple[Tensors, list[Tensors]]] = {}


def parameters(case: cases.Encoder) -> tuple[Tensors, list[Tensors]]:
    """The embedding's and each layer's, with weights as `[out, in]`. Batches share them."""
    if (key := (case.size, case.param_dtype)) not in _parameters:
        stacked = {name: tensor(array) for name, array in case.layers().items()}
        _parameters[key] = (
            {name: tensor(array) for name, array in case.embedding().items()},
            [
                {name: transposed(name, x[index]).contiguous() for name, x in stacked.items()}
                for index in range(case.size.layers)
            ],
        )
    return _parameters[key]
