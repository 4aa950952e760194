"""The sizes and options of a BERT encoder."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from jax_fused_bert.bert.families import FAMILIES, OLD_MODEL_TYPES
from jax_fused_bert.bert.family import Family, HeadLayout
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
    "embedding_size": 2**16,
    "num_key_value_heads": 2**16,
    "head_dim": 2**16,
    "local_attention": 2**24,
    "global_attn_every_n_layers": 2**24,
}
_RATES = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "classifier_dropout",
    "qa_dropout",
    "embedding_dropout",
    "mlp_dropout",
    "summary_last_dropout",
)
_FLAGS = "is_causal", "attention_bias", "mlp_bias", "norm_bias", "classifier_bias", "decoder_bias"
GLOBAL, LOCAL = LAYER_TYPES = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class _Default:
    """Stands for the family's value of a field, which is BERT's unless it has its own."""

    of_bert: Any


def _default(of_bert: Any) -> Any:
    return _Default(of_bert)


def _option() -> Any:
    """A field that only some families have. It is None in the others."""
    return dataclasses.field(default=None, metadata={"option": True})


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class BertConfig:
    """The architecture of a `Bert`, in the field names of transformers' `BertConfig`.

    The defaults are BERT-base with no head. From "electra" on, a family has the defaults of its
    config in transformers. The fields after `other_fields` are options of some families only.

    Attributes:
      model_type: "bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "electra",
        "modernbert", "nomic_bert", "gte", "eurobert" or "qwen3".
      pad_token_id: That of the `model_type` by default, or -1 for none. Only RoBERTa's positions
        and the token that Qwen3's classifier reads depend on it.
      layer_norm_eps: That of every norm, of either kind.
      head: "sequence_classification", "multiple_choice", "token_classification",
        "question_answering", "masked_lm", "causal_lm", "replaced_token_detection" or None, as far
        as the family has them.
      num_labels: The logits of a classifier; as many as `id2label` has, or 2.
      id2label: The labels' names in order, as a tuple. A list or a dictionary is taken too.
      classifier_dropout: The rate in a classification head; `hidden_dropout_prob` if None.
      qa_dropout: The rate in DistilBERT's question answering head.
      other_fields: The rest of config.json, which is saved with the model, as JSON text. A
        dictionary is taken too.
      num_key_value_heads: `num_attention_heads` if None.
      head_dim: `hidden_size / num_attention_heads` if None.
      rope_theta: The base of rotary positions. `local_rope_theta` is that of layers with a window.
      rope_factor: The factor of linear RoPE scaling.
      local_attention: In a layer with a window, a token sees half as many on each side.
      layer_types: "full_attention" or "sliding_attention" for each layer. If None, every
        `global_attn_every_n_layers`-th is full, from the first.

    Example:
      >>> config = fb.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
      >>> modernbert_base = fb.BertConfig(model_type="modernbert")
    """

    model_type: str = "bert"
    vocab_size: int = _default(30522)
    hidden_size: int = _default(768)
    num_hidden_layers: int = _default(12)
    num_attention_heads: int = _default(12)
    intermediate_size: int = _default(3072)
    hidden_act: str = _default("gelu")
    max_position_embeddings: int = _default(512)
    type_vocab_size: int = _default(2)
    pad_token_id: Any = None
    initializer_range: float = 0.02
    layer_norm_eps: float = _default(1e-12)
    hidden_dropout_prob: float = _default(0.1)
    attention_probs_dropout_prob: float = _default(0.1)
    head: str | None = None
    num_labels: Any = None
    id2label: Any = None
    classifier_dropout: float | None = None
    qa_dropout: float = 0.1
    tie_word_embeddings: bool = _default(True)
    other_fields: Any = dataclasses.field(default="{}", hash=False)
    embedding_size: int | None = _option()
    num_key_value_heads: int | None = _option()
    head_dim: int | None = _option()
    rope_theta: float | None = _option()
    rope_factor: float | None = _option()
    local_rope_theta: float | None = _option()
    local_attention: int | None = _option()
    global_attn_every_n_layers: int | None = _option()
    layer_types: tuple[str, ...] | None = _option()
    is_causal: bool | None = _option()
    attention_bias: bool | None = _option()
    mlp_bias: bool | None = _option()
    norm_bias: bool | None = _option()
    classifier_bias: bool | None = _option()
    decoder_bias: bool | None = _option()
    classifier_activation: str | None = _option()
    classifier_pooling: str | None = _option()
    embedding_dropout: float | None = _option()
    mlp_dropout: float | None = _option()
    summary_last_dropout: float | None = _option()

    def __post_init__(self) -> None:
        op, values = type(self).__name__, vars(self)
        checks.choice(op, "model_type", self.model_type, [*FAMILIES, *OLD_MODEL_TYPES])
        values["model_type"] = OLD_MODEL_TYPES.get(self.model_type, self.model_type)
        unused = self._take_defaults(op)
        # Python's own values keep the config hashable, whatever kind of scalar came.
        self._convert(op, {name: x for name, x in values.items() if name not in unused})
        values |= self.family.fixed
        self._check_sizes(op)
        if self.layer_types is not None:
            values["layer_types"] = self._irregular_layer_types(op)

    def _take_defaults(self, op: str) -> set[str]:
        """Fills in the family's values, and returns the fields that may be None and are."""
        values, defaults, unused = vars(self), self.family.defaults, set()
        for field in dataclasses.fields(self):
            value = values[name := field.name]
            if name in OPTIONS and name not in defaults and value is not None:
                raise ValueError(f"{op}: {self.model_type} has no option {name}, got {value!r}.")
            if isinstance(value, _Default):
                values[name] = defaults.get(name, value.of_bert)
            elif value is None and field.default is None:
                values[name] = defaults.get(name)
                if name == "pad_token_id":
                    pad, words = values[name] or 0, self.vocab_size
                    # transformers refuses a padding token that is not in the table.
                    values[name] = -1 if isinstance(words, int) and pad >= max(words, 2) else pad
                elif values[name] is None:
                    unused.add(name)
        return unused

    def _convert(self, op: str, given: dict[str, Any]) -> None:
        values, family = vars(self), self.family
        checks.choice(op, "head", self.head, [None, *family.heads])
        values["id2label"] = labels = label_names(op, self.id2label)
        given.setdefault("num_labels", 2 if labels is None else len(labels))
        for name, value in given.items():
            if name in _SIZES:
                values[name] = size = checks.count(op, name, value)
                has_no_types = name == "type_vocab_size" and self.rope_theta is not None
                if size == 0 and name not in family.fixed and not has_no_types:
                    raise ValueError(f"{op}: {name} must be at least 1, got 0.")
                if size > _SIZES[name]:
                    raise ValueError(f"{op}: {name} must be at most {_SIZES[name]}, got {size}.")
            elif name in _RATES:
                values[name] = checks.probability(op, name, value)
            elif name in (*_FLAGS, "tie_word_embeddings"):
                values[name] = bool(value)
            elif name in ("initializer_range", "layer_norm_eps"):
                values[name] = checks.number(op, name, value, minimum=0)
            elif name in ("rope_theta", "local_rope_theta", "rope_factor"):
                values[name] = checks.positive(op, name, value)
            elif name in ("hidden_act", "classifier_activation"):
                checks.choice(op, name, value, _ACTIVATIONS)
            elif name == "classifier_pooling":
                checks.choice(op, name, value, family.poolings)
        # Some configs say with -1 that there is no padding token.
        has_none = isinstance(pad := self.pad_token_id, numbers.Integral) and pad == -1
        values["pad_token_id"] = -1 if has_none else checks.count(op, "pad_token_id", pad)
        checks.extent(op, "pad_token_id", self.pad_token_id)
        values["other_fields"] = OtherFields.of(self.other_fields)

    def _check_sizes(self, op: str) -> None:
        heads = self.num_attention_heads
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"{op}: hidden_size must be a multiple of num_attention_heads, {heads}, got "
                f"{self.hidden_size}."
            )
        if heads % (self.num_key_value_heads or heads):
            raise ValueError(
                f"{op}: num_key_value_heads must divide num_attention_heads, {heads}, got "
                f"{self.num_key_value_heads}."
            )
        if self.rope_theta is not None and self.head_size % 2:
            raise ValueError(
                f"{op}: rotary positions need heads of an even size, got {self.head_size}."
            )
        if self.id2label is not None and len(self.id2label) != self.num_labels:
            raise ValueError(
                f"{op}: id2label must name the {self.num_labels} labels of num_labels, got "
                f"{len(self.id2label)}."
            )
        if self.max_length < 1:
            raise ValueError(
                f"{op}: max_position_embeddings must exceed pad_token_id + 1, where positions "
                f"of {self.model_type} start, got {self.max_position_embeddings}."
            )

    def _irregular_layer_types(self, op: str) -> tuple[str, ...] | None:
        """Regular ones become None, so that both spellings give one config."""
        given, depth = self.layer_types, self.num_hidden_layers
        if not isinstance(given, list | tuple) or len(given) < depth:
            raise ValueError(f"{op}: layer_types must list the {depth} layers, got {given!r}.")
        for kind in (types := tuple(given[:depth])):
            checks.choice(op, "each of layer_types", kind, LAYER_TYPES)
        return None if types == self._regular_layer_types() else types

    def _regular_layer_types(self) -> tuple[str, ...]:
        period = self.global_attn_every_n_layers or 1
        return tuple(LOCAL if i % period else GLOBAL for i in range(self.num_hidden_layers))

    def __repr__(self) -> str:
        names = (x.name for x in dataclasses.fields(self) if self.has(x.name))
        return f"BertConfig({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def has(self, name: str) -> bool:
        """Whether a field is not an option of other families only."""
        return name not in OPTIONS or name in self.family.defaults

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence has positions for."""
        unused = self.pad_token_id + 1 if self.family.counts_positions else 0
        return self.max_position_embeddings - unused

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_types(self) -> tuple[str, ...]:
        """`layer_types`, whether or not they are stated."""
        return self.layer_types or self._regular_layer_types()

    @property
    def counts_distances(self) -> bool:
        """Whether attention goes by how far apart two tokens lie, and not by their positions."""
        return bool(self.family.modules.relative_table) or LOCAL in self.attention_types

    def dropout_rate(self, field: str | None) -> float:
        """The rate in a field that the family names for some place, if it names one."""
        rate = 0.0 if field is None else getattr(self, field)
        return self.hidden_dropout_prob if rate is None else rate

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The description of each layer."""
        dropouts = self.family.dropouts
        sites = dropouts.probabilities, dropouts.attention, dropouts.mlp
        rates: Any = tuple(map(self.dropout_rate, sites))
        spec = LayerSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            key_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            inner=self.intermediate_size,
            activation=self.activation,
            epsilon=self.layer_norm_eps,
            norm_bias=self.norm_bias is not False,
            is_causal=bool(self.is_causal),
            rope_theta=self.rope_theta,
            rope_factor=self.rope_factor or 1.0,
            dropout_rates=rates,
            inner_dropout_rate=self.dropout_rate(dropouts.inner),
            **self.family.layer,
        )
        biases = ("qkv", "out") * bool(self.attention_bias) + ("up", "down") * bool(self.mlp_bias)
        spec = dataclasses.replace(spec, biases=spec.biases + biases)
        reach = (self.local_attention or 0) // 2
        local = dataclasses.replace(spec, window=(reach, reach), rope_theta=self.local_rope_theta)
        return tuple(local if kind == LOCAL else spec for kind in self.attention_types)

    @property
    def activation(self) -> str:
        """`hidden_act` as `linear` spells it."""
        return _ACTIVATIONS[self.hidden_act]

    @property
    def head_layout(self) -> HeadLayout:
        """That of the head, with all that the config decides filled in."""
        layout = self.family.heads[str(self.head)]
        flags = {name: getattr(layout, name) for name in ("has_bias", "has_dense_bias")}
        activation = _ACTIVATIONS[self.classifier_activation or self.hidden_act]
        return layout._replace(
            activation=layout.activation or activation,
            pooling=self.family.poolings.get(str(self.classifier_pooling), layout.pooling),
            **{name: getattr(self, x) for name, x in flags.items() if isinstance(x, str)},
        )


OPTIONS = frozenset(x.name for x in dataclasses.fields(BertConfig) if x.metadata.get("option"))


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
