"""Turns logits into scores, and ranks documents by them."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_fused_bert.bert import BertConfig
from jax_fused_bert.text.settings import CROSS_ENCODER, Settings

Activation = Callable[[np.ndarray], Any]

# The classes of torch.nn that a reranker may name.
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": lambda x: x,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def activation_of(settings: Settings, config: BertConfig) -> Activation:
    """The one that a reranker names, in any of the places that releases have had for it."""
    fields = json.loads(config.other_fields)
    path = (
        (settings.kind == CROSS_ENCODER and settings.model_config.get("activation_fn"))
        or (fields.get("sentence_transformers") or {}).get("activation_fn")
        or fields.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise ValueError(
            f"TextEncoder: the checkpoint's activation {path!r} is not supported. Pass "
            "activation_fn, a function of NumPy logits."
        )
    return _ACTIVATIONS[name]


def ranking(
    scores: np.ndarray, top_k: int | None, documents: Sequence[str] | None
) -> list[dict[str, Any]]:
    """The best first, with their texts if those are given. Equal scores keep their order."""
    order = np.argsort(-scores, kind="stable")[:top_k]
    pairs = zip(order.tolist(), scores[order].tolist(), strict=True)
    if documents is None:
        return [{"corpus_id": index, "score": score} for index, score in pairs]
    return [{"corpus_id": i, "score": score, "text": documents[i]} for i, score in pairs]
