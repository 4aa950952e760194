"""The models whose files the first release wrote, and what is recorded of each."""

import hashlib
from pathlib import Path

import jax
import numpy as np

import jax_fused_bert as fb

ARCHIVE = Path(__file__).parents[1] / "expected" / "version-1.tar.xz"
MODES = ["floats", "int8", "fp8"]
# The folders beside the archive. They hold a BERT with no head, which was saved in float16.
PLAIN_FOLDERS = ["version-1-original", "version-1-int8", "version-1-fp8"]

CONFIG = fb.BertConfig(
    model_type="mpnet",
    vocab_size=8,
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=8,
    max_position_embeddings=8,
    head="sequence_classification",
    id2label=["no", "yes", "größer"],
)
IDS = np.array([[0, 5, 3, 7, 2], [4, 6, 2, 1, 1]], np.int32)
MASK = IDS != 1


def in_each_mode(model):
    return {mode: model if mode == "floats" else model.quantize(mode) for mode in MODES}


def digests(model):
    """The type and a hash of each leaf, by its path."""
    return {
        jax.tree_util.keystr(path): (
            f"{x.dtype}{list(x.shape)} {hashlib.sha256(np.asarray(x).tobytes()).hexdigest()[:16]}"
        )
        for path, x in jax.tree.leaves_with_path(model)
    }


@jax.jit
def run(model):
    return model(IDS, MASK)
