"""The sizes and options of a BERT encoder."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from jax_fused_bert.bert.families import FAMILIES, HEADS, Family
from jax_fused_bert.bert.other_fields import OtherFields
from jax_fused_bert.bert.spec import LayerSpec
from jax_fused_bert.ops import checks

# The values of hidden_act, and what `linear` calls them.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

# Each size and its limit, which is far past any published encoder's.
_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**16,
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**16,
    "intermediate_size": 2**18,
    "max_position_embeddings": 2**24,
    "type_vocab_size": 2**24,
    "num_labels": 2**24,
}
_RATES = "hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "qa_dropout"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The architecture of a `Bert`, in the field names of transformers' `BertConfig`.

    The defaults are BERT-base with no head.

    Attributes:
      model_type: "bert", "roberta", "xlm-roberta", "distilbert" or "mpnet". The last two have no
        token types, and DistilBERT's `layer_norm_eps` is always 1e-12.
      pad_token_id: That of the `model_type` by default. Only positions depend on it.
      head: "sequence_classification", "token_classification", "question_answering", "masked_lm"
        or None.
      num_labels: The logits of a head other than "masked_lm"; as many as `id2label` has, or 2.
      id2label: The labels' names in order, as a tuple. A list or a dictionary is taken too.
      classifier_dropout: The rate in a classification head; `hidden_dropout_prob` if None.
      qa_dropout: The rate in DistilBERT's question answering head.
      other_fields: The rest of config.json, which is saved with the model, as JSON text. A
        dictionary is taken too.

    Example:
      >>> config = fb.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    """

    model_type: str = "bert"
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: Any = None
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    head: str | None = None
    num_labels: Any = None
    id2label: Any = None
    classifier_dropout: float | None = None
    qa_dropout: float = 0.1
    tie_word_embeddings: bool = True
    other_fields: Any = dataclasses.field(default="{}", hash=False)

    def __post_init__(self) -> None:
        op = type(self).__name__
        checks.choice(op, "model_type", self.model_type, FAMILIES)
        checks.choice(op, "hidden_act", self.hidden_act, _ACTIVATIONS)
        checks.choice(op, "head", self.head, [None, *HEADS])
        # Python's own values keep the config hashable, whatever kind of scalar came.
        values = vars(self)
        values["id2label"] = labels = label_names(op, self.id2label)
        if self.num_labels is None:
            values["num_labels"] = 2 if labels is None else len(labels)
        pad = self.family.pad_token_id if self.pad_token_id is None else self.pad_token_id
        # Some configs say with -1 that there is no padding token.
        has_none = isinstance(pad, numbers.Integral) and pad == -1
        values["pad_token_id"] = -1 if has_none else checks.count(op, "pad_token_id", pad)
        checks.extent(op, "pad_token_id", self.pad_token_id)
        values["tie_word_embeddings"] = bool(self.tie_word_embeddings)
        values["other_fields"] = OtherFields.of(self.other_fields)
        for name, most in _SIZES.items():
            values[name] = size = checks.count(op, name, values[name])
            if size == 0 and name not in self.family.fixed:
                raise ValueError(f"{op}: {name} must be at least 1, got 0.")
            if size > most:
                raise ValueError(f"{op}: {name} must be at most {most}, got {size}.")
        for name in _RATES:
            if name != "classifier_dropout" or values[name] is not None:
                values[name] = checks.probability(op, name, values[name])
        for name in ("initializer_range", "layer_norm_eps"):
            values[name] = checks.number(op, name, values[name], minimum=0)
        values |= self.family.fixed
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"{op}: hidden_size must be a multiple of num_attention_heads, "
                f"{self.num_attention_heads}, got {self.hidden_size}."
            )
        if labels is not None and len(labels) != self.num_labels:
            raise ValueError(
                f"{op}: id2label must name the {self.num_labels} labels of num_labels, got "
                f"{len(labels)}."
            )
        if self.max_length < 1:
            raise ValueError(
                f"{op}: max_position_embeddings must exceed pad_token_id + 1, where positions "
                f"of {self.model_type} start, got {self.max_position_embeddings}."
            )

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence has positions for."""
        unused = self.pad_token_id + 1 if self.family.counts_positions else 0
        return self.max_position_embeddings - unused

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The description of each layer."""
        hidden = self.hidden_dropout_prob
        after_attention = hidden * self.family.drops_attention_output
        spec = LayerSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            key_heads=self.num_attention_heads,
            head_size=self.hidden_size // self.num_attention_heads,
            inner=self.intermediate_size,
            activation=self.activation,
            epsilon=self.layer_norm_eps,
            dropout_rates=(self.attention_probs_dropout_prob, after_attention, hidden),
        )
        return (spec,) * self.num_hidden_layers

    @property
    def activation(self) -> str:
        """`hidden_act` as `linear` spells it."""
        return _ACTIVATIONS[self.hidden_act]


def label_names(op: str, labels: Any) -> tuple[str, ...] | None:
    """The names in the order of their ids, or None if there are none."""
    if labels is None:
        return None
    if isinstance(labels, Mapping):
        by_id = {str(index): name for index, name in labels.items()}
        if by_id.keys() != set(map(str, range(len(labels)))):
            raise ValueError(f"{op}: the ids of id2label must count from 0, got {list(labels)}.")
        labels = [by_id[str(index)] for index in range(len(labels))]
    if not isinstance(labels, list | tuple):
        raise TypeError(f"{op}: id2label must be a list or a dictionary of names, got {labels!r}.")
    return tuple(map(str, labels)) or None
