"""What describes a family of encoders: what it computes, and what transformers calls its parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Each kind of head, and the end of the name of transformers' class that has it.
HEADS = {
    "sequence_classification": "ForSequenceClassification",
    "multiple_choice": "ForMultipleChoice",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "masked_lm": "ForMaskedLM",
    "causal_lm": "ForCausalLM",
    "replaced_token_detection": "ForPreTraining",
}
# The heads that have a logit for each word, those that have only one, and those that give a row of
# logits for each sequence rather than for each token.
LANGUAGE_MODELS = "masked_lm", "causal_lm"
SINGLE_LOGIT = "multiple_choice", "replaced_token_detection"
PER_SEQUENCE = "sequence_classification", "multiple_choice"
# What the names of a bare encoder's tensors start with, in any family.
ENCODER_MODULES = (
    "embeddings.",
    "embeddings_project.",
    "embed_tokens.",
    "emb_ln.",
    "encoder.",
    "transformer.",
    "layers.",
    "norm.",
    "final_norm.",
    "pooler.",
)


class HeadLayout(NamedTuple):
    """The modules of `out(dropout(norm(activation(dense(x)))))`, of which only `out` is needed.

    Attributes:
      activation: As in `linear`. None is the config's.
      bias: Where the bias of `out` is stored, if that has a name of its own.
      dropout: The field of the config that has the rate, if there is dropout.
      drops_input: Whether there is dropout before `dense` too.
      has_bias: Whether `out` has one, or the field of the config that says so.
      has_dense_bias: The same for `dense`.
      pooling: What a sequence classifier reads: the "first" token, the "last" one that is not the
        padding token, or the "mean" state. With "late" it takes the mean of the tokens' logits.
      prefix: That of the encoder's tensors, if it is not the family's first.
      required: The one value that each of these fields of config.json may have with this head.
    """

    out: str
    dense: str | None = None
    activation: str | None = None
    norm: str | None = None
    bias: str | None = None
    dropout: str | None = None
    drops_input: bool = False
    has_bias: bool | str = True
    has_dense_bias: bool | str = True
    pooling: str = "first"
    prefix: str | None = None
    required: Mapping[str, Any] = {}


class Modules(NamedTuple):
    """The names of an encoder's modules on disk. The defaults are BERT's.

    Attributes:
      embedding_norm: None if the first layer's norm is the only one that the embeddings pass.
      projection: The dense layer that widens narrow embeddings.
      relative_table: A bias by distance, which all layers share.
      layer: What the names of a layer's modules start with, before its index.
      qkv: One module, or one each for the queries, the keys and the values.
      head_norms: The norms of the queries' heads and of the keys'.
      up: One module, or the one that is activated and the one that multiplies it.
      activates_second_half: Whether that single module has its halves the other way round.
      output_norm: The norm after the MLP. In a pre-norm family it is stored with the next layer.
      final_norm: What takes its place after the last layer of a pre-norm family.
    """

    word_table: str = "embeddings.word_embeddings"
    position_table: str = "embeddings.position_embeddings"
    type_table: str = "embeddings.token_type_embeddings"
    embedding_norm: str | None = "embeddings.LayerNorm"
    projection: str = "embeddings_project"
    relative_table: str | None = None
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    head_norms: tuple[str, ...] = ()
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: tuple[str, ...] = ("intermediate.dense",)
    activates_second_half: bool = False
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    final_norm: str | None = None


class Dropouts(NamedTuple):
    """The field of the config that has the rate of each place, if there is dropout there."""

    embeddings: str | None = "hidden_dropout_prob"
    probabilities: str | None = "attention_probs_dropout_prob"
    attention: str | None = "hidden_dropout_prob"
    mlp: str | None = "hidden_dropout_prob"
    inner: str | None = None


class Family(NamedTuple):
    """The defaults are BERT's.

    Attributes:
      name: What the names of transformers' classes start with.
      prefixes: What the names of the encoder's tensors may start with. With a head, they are saved
        with the first.
      heads: The layout of each of `HEADS` that it has.
      layer: The fields of `LayerSpec` that the config has no say in.
      counts_positions: Whether positions count the tokens other than the padding token, from
        after its id.
      poolings: The values of `classifier_pooling`, and what `HeadLayout.pooling` calls them.
      defaults: Those of `BertConfig`, where they are not BERT's. The family has an option, such as
        `rope_theta`, only if it is here.
      fixed: The fields of `BertConfig` that this family has no choice of.
      file_defaults: Those of config.json, where they are not the ones of `BertConfig`.
      renamed: What config.json calls fields of `BertConfig`.
      old_names: What it called them before transformers had the family.
      required: The one value that each of these fields of config.json may have, besides null.
      published_code: What the names of classes start with in the code that the family was
        published with. We compute what it does, so `auto_map` may name it.
    """

    name: str
    prefixes: tuple[str, ...]
    heads: Mapping[str, HeadLayout]
    modules: Modules = Modules()
    layer: Mapping[str, Any] = {}
    dropouts: Dropouts = Dropouts()
    counts_positions: bool = False
    poolings: Mapping[str, str] = {}
    defaults: Mapping[str, Any] = {}
    fixed: Mapping[str, Any] = {}
    file_defaults: Mapping[str, Any] = {}
    renamed: Mapping[str, str] = {}
    old_names: Mapping[str, str] = {}
    required: Mapping[str, Any] = {"position_embedding_type": "absolute"}
    published_code: tuple[str, ...] = ()

    @property
    def word_table(self) -> str:
        return f"{self.modules.word_table}.weight"

    @property
    def decoder(self) -> str:
        """The name of the language model's last weight, which may be tied to the word table."""
        return next(f"{x.out}.weight" for head, x in self.heads.items() if head in LANGUAGE_MODELS)

    def without_prefix(self, name: str) -> str:
        first, _, rest = name.partition(".")
        return rest if first in self.prefixes else name

    def plain_name(self, name: str) -> str:
        """A tensor's name as a bare encoder of today spells it."""
        name = self.without_prefix(name)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def prefixed_name(self, name: str, head: str | None) -> str:
        """A tensor's name in a checkpoint that has a head: this one, or with None another."""
        prefix = (head and self.heads[head].prefix) or self.prefixes[0]
        bare = self.without_prefix(name)
        return f"{prefix}.{bare}" if bare.startswith(ENCODER_MODULES) else name
