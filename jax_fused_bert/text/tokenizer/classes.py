"""The tokenizer classes of transformers 5, and which of them a checkpoint gets.

Every class but the generic one takes only the vocabulary from tokenizer.json. It builds the other
stages anew, from the fields of tokenizer_config.json.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]

GENERIC = "PreTrainedTokenizerFast"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """The rules of one class. The defaults are those of the generic class.

    Attributes:
      model: The type of its model, or None if it takes tokenizer.json as it is.
      stages: Gives its normalizer, its pre-tokenizer and its model's options, from the fields and
        the contents of tokenizer.json.
      defaults: The values of the fields that the checkpoint does not state.
      single: The template for one text, in which a special token is named by its role. If it
        has none, it serves only where tokenizer.json has no post-processor.
      pair: The same for a pair. A colon precedes a token type other than 0.
      gives_types: Whether the model gets token types, unless `model_input_names` says otherwise.
      mask_lstrip: Whether a mask token that is given with no flags takes the spaces before it.
      resets_flags: Whether special tokens lose the flags that the files give them.
    """

    model: str | None = None
    stages: Callable[[Json, Json], Json] = lambda fields, saved: {}
    defaults: Mapping[str, Any] = {}
    single: str = "A"
    pair: str = "A B:1"
    # transformers 5 sends none for the generic class. Such models were trained with them.
    gives_types: bool = True
    mask_lstrip: bool = False
    resets_flags: bool = False

    @property
    def has_template(self) -> bool:
        return self.single != "A"


def steps(stage: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as the list of its steps."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return stage["normalizers" if "normalizers" in stage else "pretokenizers"]


def byte_level(add_prefix_space: bool, use_regex: bool) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


QWEN2_SPLIT = _split({"Regex": _QWEN2_WORDS}, "Isolated")


def _bert(fields: Json, saved: Json) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": fields["tokenize_chinese_chars"],
            "strip_accents": fields["strip_accents"],
            "lowercase": fields["do_lower_case"],
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "unk_token": fields["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _roberta(fields: Json, saved: Json) -> Json:
    return {"pre_tokenizer": byte_level(bool(fields["add_prefix_space"]), use_regex=True)}


def _qwen2(fields: Json, saved: Json) -> Json:
    to_bytes = byte_level(bool(fields["add_prefix_space"]), use_regex=False)
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [QWEN2_SPLIT, to_bytes]},
    }


def _xlm_roberta(fields: Json, saved: Json) -> Json:
    charsmaps = (x for x in steps(saved.get("normalizer")) if x["type"] == "Precompiled")
    metaspace: Json = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    if not fields["add_prefix_space"]:
        # This is all that Metaspace does then, and tokenizers 1.0 refuses it in that form.
        metaspace = _split({"String": "▁"}, "MergedWithNext")
    return {
        "normalizer": next(charsmaps, None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace],
        },
        "model": {"unk_id": 3},
    }


def _camembert(fields: Json, saved: Json) -> Json:
    pieces = [piece for piece, _ in saved["model"]["vocab"]]
    unknown = pieces.index(fields["unk_token"]) if fields["unk_token"] in pieces else 0
    return _xlm_roberta(fields, saved) | {"model": {"unk_id": unknown}}


def _tokens(**by_role: str) -> Json:
    return {f"{role}_token": token for role, token in by_role.items()}


_BERT_OPTIONS = {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
_BERT_TOKENS = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_TOKENS = _tokens(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_QWEN2_TOKENS = _tokens(eos="<|endoftext|>", unk="<|endoftext|>", pad="<|endoftext|>")
_CAMEMBERT_TOKENS = {"additional_special_tokens": ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]}

_BERT = TokenizerClass(
    "WordPiece", _bert, _BERT_OPTIONS | _BERT_TOKENS, "cls A sep", "cls A sep B:1 sep:1"
)
_ROBERTA = TokenizerClass(
    "BPE",
    _roberta,
    _ROBERTA_TOKENS | {"add_prefix_space": False},
    "cls A sep",
    "cls A sep sep B sep",
    gives_types=False,
)
_XLM_ROBERTA = TokenizerClass(
    "Unigram",
    _xlm_roberta,
    _ROBERTA_TOKENS | {"add_prefix_space": True},
    "bos A eos",
    "bos A eos eos B eos",
    gives_types=False,
)

# Each name may also end in "Fast".
CLASSES = {
    "PreTrainedTokenizer": TokenizerClass(),
    "TokenizersBackend": TokenizerClass(),
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT._replace(gives_types=False),
    "ElectraTokenizer": _BERT,
    "MPNetTokenizer": _ROBERTA._replace(
        model="WordPiece",
        stages=_bert,
        defaults=_BERT_OPTIONS | _ROBERTA_TOKENS | _tokens(unk="[UNK]"),
        mask_lstrip=True,
    ),
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _XLM_ROBERTA,
    "CamembertTokenizer": _XLM_ROBERTA._replace(
        stages=_camembert, defaults={**_XLM_ROBERTA.defaults, **_CAMEMBERT_TOKENS}, mask_lstrip=True
    ),
    "Qwen2Tokenizer": TokenizerClass(
        "BPE",
        _qwen2,
        _QWEN2_TOKENS | {"add_prefix_space": False},
        gives_types=False,
        resets_flags=True,
    ),
}

_BY_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "eurobert": GENERIC,
    "gte": "XLMRobertaTokenizer",
    "modernbert": GENERIC,
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# For these, transformers overrules the class that the checkpoint names.
_MODEL_TYPE_DECIDES = "modernbert", "qwen2"


def choose(source: str, fields: Json, config: Json, otherwise: str) -> tuple[str, TokenizerClass]:
    """The name and the rules of the class that `AutoTokenizer` picks.

    Args:
      source: The checkpoint's name, for errors.
      fields: The contents of tokenizer_config.json.
      config: The contents of config.json.
      otherwise: The class of a checkpoint that names neither a class nor a model type.
    """
    code = fields.get("auto_map")
    if code := code.get("AutoTokenizer") if isinstance(code, dict) else code:
        raise ValueError(
            f"{source}: auto_map in tokenizer_config.json names the custom tokenizer {code}, whose "
            "rules are not known."
        )
    model_type = str(config.get("model_type") or "")
    name = fields.get("tokenizer_class") or config.get("tokenizer_class")
    if not name or model_type in _MODEL_TYPE_DECIDES:
        name = _BY_MODEL_TYPE.get(model_type) if model_type else otherwise
    if (rules := CLASSES.get(str(name).removesuffix("Fast"))) is None:
        what = f"the tokenizer class {name}" if name else f"the tokenizer of a {model_type} model"
        raise ValueError(
            f"{source}: the rules of {what} are not known. If tokenizer.json alone gives the right "
            f'tokens, set "tokenizer_class": "{GENERIC}" in tokenizer_config.json.'
        )
    return str(name), rules
