"""The families of encoders as data: what each computes, and what transformers calls its parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Each kind of head, and the end of the name of transformers' class that has it.
HEADS = {
    "sequence_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "masked_lm": "ForMaskedLM",
}
_ENCODER_MODULES = "embeddings.", "encoder.", "transformer.", "pooler."


class HeadLayout(NamedTuple):
    """The modules of `out(dropout(norm(activation(dense(x)))))`, of which only `out` is needed.

    Attributes:
      activation: As in `linear`. None is the one of the model's layers.
      bias: Where the bias of `out` is stored, if that has a name of its own.
      dropout: The field of the config that has the rate, if there is dropout.
      drops_input: Whether there is dropout before `dense` too.
    """

    out: str
    dense: str | None = None
    activation: str | None = None
    norm: str | None = None
    bias: str | None = None
    dropout: str | None = None
    drops_input: bool = False


class Family(NamedTuple):
    """The defaults are BERT's.

    Attributes:
      name: What the names of transformers' classes start with.
      prefix: What the names of the encoder's tensors start with, if it has a head.
      heads: The layout of each of `HEADS`.
      layer: What the names of a layer's tensors start with, before its index.
      qkv: The modules of a layer, as are the next five.
      relative_bias: The tensor of a bias by distance, which all layers share.
      counts_positions: Whether positions count the tokens other than the padding token, from
        after its id.
      drops_attention_output: Whether the output projection is followed by dropout.
      pad_token_id: That of a config that states none.
      renamed: What config.json calls fields of `BertConfig`.
      defaults: Those of config.json, where they are not the ones of `BertConfig`.
      fixed: The fields of `BertConfig` that this family has no choice of.
    """

    name: str
    prefix: str
    heads: Mapping[str, HeadLayout]
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    relative_bias: str | None = None
    counts_positions: bool = False
    drops_attention_output: bool = True
    pad_token_id: int = 0
    renamed: Mapping[str, str] = {}
    defaults: Mapping[str, Any] = {}
    fixed: Mapping[str, Any] = {}

    @property
    def decoder(self) -> str:
        """The name of the masked LM's last weight, which may be tied to the word table."""
        return f"{self.heads['masked_lm'].out}.weight"

    def plain_name(self, name: str) -> str:
        """A tensor's name as a bare encoder of today spells it."""
        name = name.removeprefix(f"{self.prefix}.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def prefixed_name(self, name: str) -> str:
        """A tensor's name in a checkpoint that has a head."""
        return f"{self.prefix}.{name}" if name.startswith(_ENCODER_MODULES) else name


_BERT_HEADS = {
    "sequence_classification": HeadLayout(
        "classifier", "bert.pooler.dense", "tanh", dropout="classifier_dropout"
    ),
    "token_classification": HeadLayout("classifier", dropout="classifier_dropout"),
    "question_answering": HeadLayout("qa_outputs"),
    "masked_lm": HeadLayout(
        "cls.predictions.decoder",
        "cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
        bias="cls.predictions.bias",
    ),
}

_ROBERTA_HEADS = _BERT_HEADS | {
    "sequence_classification": HeadLayout(
        "classifier.out_proj",
        "classifier.dense",
        "tanh",
        dropout="classifier_dropout",
        drops_input=True,
    ),
    "masked_lm": HeadLayout(
        "lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias"
    ),
}

_DISTILBERT_HEADS = {
    "sequence_classification": HeadLayout(
        "classifier", "pre_classifier", "relu", dropout="classifier_dropout"
    ),
    "token_classification": HeadLayout("classifier", dropout="hidden_dropout_prob"),
    "question_answering": HeadLayout("qa_outputs", dropout="qa_dropout"),
    "masked_lm": HeadLayout("vocab_projector", "vocab_transform", norm="vocab_layer_norm"),
}

_ROBERTA = Family("Roberta", "roberta", _ROBERTA_HEADS, counts_positions=True, pad_token_id=1)

# By the model_type of config.json.
FAMILIES = {
    "bert": Family("Bert", "bert", _BERT_HEADS),
    "roberta": _ROBERTA._replace(defaults={"vocab_size": 50265}),
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
    "distilbert": Family(
        "DistilBert",
        "distilbert",
        _DISTILBERT_HEADS,
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
        drops_attention_output=False,
        renamed={
            "hidden_size": "dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "intermediate_size": "hidden_dim",
            "hidden_act": "activation",
            "hidden_dropout_prob": "dropout",
            "attention_probs_dropout_prob": "attention_dropout",
            "classifier_dropout": "seq_classif_dropout",
        },
        defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2},
        fixed={"type_vocab_size": 0, "layer_norm_eps": 1e-12},
    ),
    "mpnet": _ROBERTA._replace(
        name="MPNet",
        prefix="mpnet",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        relative_bias="encoder.relative_attention_bias.weight",
        defaults={"vocab_size": 30527},
        fixed={"type_vocab_size": 0, "pad_token_id": 1},
    ),
}
