"""The models' peers in PyTorch: hand-tuned, and transformers if it is installed."""

import importlib.util
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.nn import functional

from benchmarks import cases, torch_peers, torch_rotary
from benchmarks.torch_peers import Program, dense_gelu, dense_norm, normalize, programs, tensor


def _bert(case: cases.Encoder) -> Callable[[Tensor], Tensor]:
    attend, (embedding, layers) = (
        torch_peers.fastest_attention(case.batch),
        torch_peers.parameters(case),
    )
    words, positions, token_types, *embedding_norm = embedding.values()
    positions, position_ids = positions + token_types[0], torch_peers.position_ids(case.batch)

    def encode(ids: Tensor) -> Tensor:
        x = normalize(*embedding_norm, words[ids], positions[position_ids])
        for p in layers:
            qkv = functional.linear(x, p["qkv_weight"], p["qkv_bias"])
            context = attend(qkv.view(-1, 3, case.size.heads, case.size.head_width)).flatten(1)
            norm = p["attention_gamma"], p["attention_beta"]
            x = dense_norm(context, p["out_weight"], p["out_bias"], x, *norm)
            inner = dense_gelu(x, p["up_weight"], p["up_bias"])
            norm = p["output_gamma"], p["output_beta"]
            x = dense_norm(inner, p["down_weight"], p["down_bias"], x, *norm)
        return x

    return encode


def _rotary(case: cases.Encoder) -> Callable[[Tensor], Tensor]:
    encode, parameters = torch_rotary.encoder(case), torch_peers.parameters(case)
    return lambda ids: encode(ids, *parameters)


@programs.register
def _encoder(case: cases.Encoder) -> Iterator[Program]:
    encode = (_rotary if case.size.family else _bert)(case)
    yield Program("expert_torch", encode, (tensor(case.input_ids()).long(),))
    if case.wants("transformers") and importlib.util.find_spec("transformers"):
        from benchmarks import transformers_peer  # Its import takes seconds.

        yield transformers_peer.program(case)
