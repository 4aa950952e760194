"""Each model as most people run it: transformers with its default settings, in bfloat16.

The batch is padded to its longest sequence, as a tokenizer pads it, and there is no CUDA graph.
"""

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks import cases, data
from benchmarks.architectures import Size
from benchmarks.method import Sample
from benchmarks.torch_peers import DEVICE, Program, parameters, tensor

# The modules that hold each of our parameters, end to end if they are several. In a layer's,
# {0} is its index, and {1} that of the next. The last layer's `output` is `final`, if there is one.
_MODULES = {
    "bert": {
        "word": "embeddings.word_embeddings",
        "position": "embeddings.position_embeddings",
        "type": "embeddings.token_type_embeddings",
        "": "embeddings.LayerNorm",
        "qkv": " ".join(
            f"encoder.layer.{{0}}.attention.self.{x}" for x in ("query", "key", "value")
        ),
        "out": "encoder.layer.{0}.attention.output.dense",
        "attention": "encoder.layer.{0}.attention.output.LayerNorm",
        "up": "encoder.layer.{0}.intermediate.dense",
        "down": "encoder.layer.{0}.output.dense",
        "output": "encoder.layer.{0}.output.LayerNorm",
    },
    "modernbert": {
        "word": "embeddings.tok_embeddings",
        "": "embeddings.norm",
        "qkv": "layers.{0}.attn.Wqkv",
        "out": "layers.{0}.attn.Wo",
        "attention": "layers.{0}.mlp_norm",
        "up": "layers.{0}.mlp.Wi",
        "down": "layers.{0}.mlp.Wo",
        "output": "layers.{1}.attn_norm",
        "final": "final_norm",
    },
    "qwen3": {
        "word": "embed_tokens",
        "": "layers.0.input_layernorm",
        "qkv": " ".join(f"layers.{{0}}.self_attn.{x}_proj" for x in "qkv"),
        "head": "layers.{0}.self_attn.q_norm layers.{0}.self_attn.k_norm",
        "out": "layers.{0}.self_attn.o_proj",
        "attention": "layers.{0}.post_attention_layernorm",
        "up": "layers.{0}.mlp.gate_proj layers.{0}.mlp.up_proj",
        "down": "layers.{0}.mlp.down_proj",
        "output": "layers.{1}.input_layernorm",
        "final": "norm",
    },
}

_models: dict[Size, torch.nn.Module] = {}


@torch.no_grad()
def _model(case: cases.Encoder) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(**case.size.config())
    with torch.device(DEVICE):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    modules, (embedding, layers) = _MODULES[config.model_type], parameters(case)
    for index, arrays in ((None, embedding), *enumerate(layers)):
        for name, array in arrays.items():
            part, _, kind = name.rpartition("_")
            if part == "output" and index + 1 == len(layers) and "final" in modules:
                part = "final"
            paths = modules[part] if index is None else modules[part].format(index, index + 1)
            field = "bias" if kind in ("bias", "beta") else "weight"
            targets = [model.get_parameter(f"{path}.{field}") for path in paths.split()]
            pieces = array.flatten().split([target.numel() for target in targets])
            for target, piece in zip(targets, pieces, strict=True):
                target.copy_(piece.view_as(target))
    return model


def program(case: cases.Encoder) -> Program:
    if case.size not in _models:
        _models[case.size] = _model(case)
    model, batch = _models[case.size], case.batch._replace(padded=case.batch.longest)

    def encode(ids: Tensor, mask: Tensor) -> Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    def sample(states: Tensor) -> Sample:
        rows = states[tensor(batch.mask)][data.spread(batch.tokens)]
        return Sample.of({"out": rows.float().cpu().numpy()})

    args = (tensor(x.astype(np.int64)) for x in (batch.pad(case.input_ids()), batch.mask))
    return Program("transformers", encode, tuple(args), sample, is_eager=True)
