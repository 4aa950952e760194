"""Stores what transformers computes for a tiny model of each family with each head.

Only the names and shapes of the weights are stored: `families.weight` makes their values again.
Install `torch` and `transformers`, then run this file.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import families


def run(model_type, head):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 24
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=families.VOCABULARY,
        max_position_embeddings=160,
        num_labels=2 if head == "question_answering" else 3,
        tie_word_embeddings=head != "untied_masked_lm",
        # Large enough to matter, where the family has a choice.
        layer_norm_eps=1e-2,
        **sizes,
    )
    auto = getattr(transformers, "AutoModel" + families.CLASSES[head])
    with tempfile.TemporaryDirectory() as name:
        auto.from_config(config).save_pretrained(folder := Path(name))
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        recipe = {
            "config": json.loads((folder / "config.json").read_text()),
            "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        }
        model = auto.from_pretrained(families.write(folder, recipe)).eval()
    batch = {name: torch.tensor(x).long() for name, x in families.batch(model_type).items()}
    with torch.no_grad():
        out = model(**batch)
    if head == "question_answering":
        result = torch.stack([out.start_logits, out.end_logits], -1)
    else:
        result = out.last_hidden_state if head == "none" else out.logits
    return json.dumps(recipe), families.sample(result.numpy(), head)


if __name__ == "__main__":
    stored = {}
    for model_type, head in families.CASES:
        name = f"{model_type} {head}"
        stored[f"{name} recipe"], stored[name] = run(model_type, head)
    np.savez_compressed(families.PATH, **stored)
