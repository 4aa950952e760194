"""Stores what transformers computes for a tiny model of each family with each head.

Only the names and shapes of the weights are stored: `families.weight` makes their values again.
Install `torch` and `transformers`, then run this file.
"""

import copy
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

EPSILONS = {"modernbert": "norm_eps", "eurobert": "rms_norm_eps", "qwen3": "rms_norm_eps"}


def load(kind, head):
    """The recipe of a checkpoint, and transformers' model of it."""
    model_type, fields = kind.split(",")[0], copy.deepcopy(families.KINDS[kind][0])
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 24
    epsilon = "layer_norm_eps"
    if model_type in EPSILONS:
        epsilon, sizes["pad_token_id"] = EPSILONS[model_type], 1
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=families.VOCABULARY,
        max_position_embeddings=160,
        num_labels=2 if head == "question_answering" else 3,
        tie_word_embeddings=not head.startswith("untied"),
        # Large enough to matter, where the family has a choice.
        **{epsilon: 1e-2} | sizes | fields,
    )
    auto = getattr(transformers, "AutoModel" + families.CLASSES[head])
    with tempfile.TemporaryDirectory() as name:
        auto.from_config(config).save_pretrained(folder := Path(name))
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        recipe = {
            "config": json.loads((folder / "config.json").read_text()),
            "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        }
        return json.dumps(recipe), auto.from_pretrained(families.write(folder, recipe)).eval()


def run(model, head, batch):
    if head == families.CHOICES:  # Each sequence is the only choice of its question.
        batch = {name: x[:, None] for name, x in batch.items()}
    with torch.no_grad():
        out = model(**{name: torch.tensor(x).long() for name, x in batch.items()})
    if head == "question_answering":
        return torch.stack([out.start_logits, out.end_logits], -1).numpy()
    if head == "replaced_token_detection":
        return out.logits[..., None].numpy()
    return (out.last_hidden_state if head == "none" else out.logits).numpy()


if __name__ == "__main__":
    stored = {}
    for kind, head in families.CASES:
        stored[f"{kind} {head} recipe"], model = load(kind, head)
        stored[f"{kind} {head}"] = families.sample(run(model, head, families.batch(kind)), head)
        if kind in families.ROTARY and head == "none":
            batch = families.scattered(kind)
            stored[f"{kind} scattered"] = run(model, head, batch)[batch["attention_mask"] == 1]
    np.savez_compressed(families.PATH, **stored)
