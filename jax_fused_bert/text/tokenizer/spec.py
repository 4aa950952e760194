"""Reads a tokenizer's files into the one tokenizer.json that transformers would run."""

import contextlib
import json
from typing import Any, NamedTuple

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.ops import checks
from jax_fused_bert.text.tokenizer import added_tokens, classes
from jax_fused_bert.text.tokenizer.classes import Json, TokenizerClass

_SAVED, _FIELDS = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_MAP, _ADDED = "special_tokens_map.json", "added_tokens.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_VOCABULARIES = {"WordPiece": ("vocab.txt",), "BPE": ("vocab.json", "merges.txt")}

# Every file that a tokenizer may have.
FILES = (
    _SAVED,
    _FIELDS,
    _SPECIAL_MAP,
    _ADDED,
    _CHAT_TEMPLATE,
    *_VOCABULARIES["WordPiece"],
    *_VOCABULARIES["BPE"],
    "sentencepiece.bpe.model",
    "tokenizer.model",
)

# Fields that change the tokens in transformers in ways that are not followed here.
_REFUSED = (
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "gguf_file",
    "init_inputs",
    "merges",
    "post_processor",
    "tokenizer_padding",
    "tokenizer_truncation",
    "vocab",
)
# transformers ignores these beside a tokenizer.json, and in a class that has its own template.
_REFUSED_WITHOUT_TEMPLATE = "add_bos_token", "add_eos_token"
_SWITCHES = (
    "add_prefix_space",
    "do_lower_case",
    "split_special_tokens",
    "strip_accents",
    "tokenize_chinese_chars",
)
_STAGES = "normalizer", "pre_tokenizer", "post_processor", "decoder", "padding", "truncation"


class Spec(NamedTuple):
    """A tokenizer with the rules of its class and its settings applied.

    Attributes:
      pipeline: What tokenizer.json would hold, with no padding and no truncation.
      max_length: The limit that the tokenizer states, if any.
      keeps_end: Whether a text that is too long loses its start.
      splits_special: Whether a special token in a text is read as ordinary text.
      gives_types: Whether the model gets token types.
      special_ids: Those of the tokens that its fields name as special.
      has_chat_template: Whether it has one, which is saved with it but never applied.
      files: The contents of the tokenizer's files, by name.
    """

    pipeline: Json
    max_length: Any
    keeps_end: bool
    splits_special: bool
    gives_types: bool
    special_ids: frozenset[int]
    has_chat_template: bool
    files: dict[str, bytes]


def read_spec(files: ModelFiles, lower_case: bool) -> Spec:
    """`lower_case` is the setting of sentence-transformers, which acts before the tokenizer's."""
    stated, saved = (files.json(name, required=False) for name in (_FIELDS, _SAVED))
    config = files.json("config.json", required=False)
    name, rules = classes.choose(
        files.name, stated, config, classes.GENERIC if saved else "BertTokenizer"
    )
    fields = added_tokens.with_newer_names(stated)
    if "added_tokens_decoder" not in fields:
        special_map, added = (files.json(x, required=False) for x in (_SPECIAL_MAP, _ADDED))
        fields = added_tokens.with_decoder(fields, special_map, added, saved)
    _check_fields(files.name, fields, has_template=bool(saved or rules.has_template))
    # transformers keeps two things of the padding and truncation last used before a save.
    if saved.get("padding") and rules.model is None:
        fields = {"pad_token": saved["padding"]["pad_token"]} | fields
    last_side = (saved.get("truncation") or {}).get("direction", "Right").lower()
    side = fields.get("truncation_side", last_side)
    checks.choice(files.name, "truncation_side", side, ["left", "right"])

    saved = saved or {"model": _read_vocabulary(files, name, rules)}
    pipeline = _pipeline(files.name, name, rules, fields, saved)
    steps = classes.steps(pipeline["normalizer"])
    if lower_case and (step := {"type": "Lowercase"}) not in steps:
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": [step, *steps]}

    contents = _read_files(files)
    if stated.get("tokenizer_class") != name:  # The next config.json may imply another class.
        contents[_FIELDS] = json.dumps(stated | {"tokenizer_class": name}, indent=2).encode()
    inputs = fields.get("model_input_names")
    return Spec(
        pipeline,
        max_length=fields.get("model_max_length", fields.get("max_len")),
        keeps_end=side == "left",
        splits_special=bool(fields.get("split_special_tokens")),
        gives_types=rules.gives_types if inputs is None else "token_type_ids" in inputs,
        special_ids=added_tokens.special_ids(rules, fields, pipeline["added_tokens"]),
        has_chat_template=bool(stated.get("chat_template") or files.find(_CHAT_TEMPLATE)),
        files=contents,
    )


def _check_fields(source: str, fields: Json, has_template: bool) -> None:
    for name in _REFUSED if has_template else _REFUSED + _REFUSED_WITHOUT_TEMPLATE:
        if fields.get(name):
            raise ValueError(f"{source}: the field {name} of {_FIELDS} is not supported.")
    for name in _SWITCHES:
        if not isinstance(value := fields.get(name), bool | None):
            raise ValueError(f"{source}: {name} in {_FIELDS} must be a boolean, got {value!r}.")


def _read_files(files: ModelFiles) -> dict[str, bytes]:
    contents = {}
    for name in FILES:
        # Those that decide the tokens were read already. Without the Hub, a cache may lack others.
        with contextlib.suppress(FileNotFoundError):
            contents[name] = files.path(name).read_bytes()
    return contents


def _read_vocabulary(files: ModelFiles, name: str, rules: TokenizerClass) -> Json:
    """The model of an older checkpoint, which has no tokenizer.json."""
    needed = _VOCABULARIES.get(rules.model or "", ())
    if not needed or not all(map(files.find, needed)):
        others = f", nor the {' and '.join(needed)} of a {name}" if needed else ""
        raise FileNotFoundError(
            f"{files.name} has no {_SAVED}{others}. Pass tokenizer= with a model that has."
        )
    lines = files.path(needed[-1]).read_text("utf-8-sig").removesuffix("\n").split("\n")
    if rules.model == "WordPiece":
        return {"vocab": {line.rstrip(): index for index, line in enumerate(lines)}}
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {"vocab": files.json("vocab.json"), "merges": merges}


def _model_type(model: Json) -> str:
    """Older files do not state it."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return model.get("type", "WordPiece" if "max_input_chars_per_word" in model else "WordLevel")


def _pipeline(source: str, name: str, rules: TokenizerClass, fields: Json, saved: Json) -> Json:
    model = {"type": _model_type(saved["model"])} | saved["model"]
    stated = {**rules.defaults, **fields}
    values = {k: x["content"] if _has_flags(x) else x for k, x in stated.items()}
    pipeline: Json = {"version": "1.0", **dict.fromkeys(_STAGES)}
    if rules.model is None:
        pipeline |= saved | {"model": model, "padding": None, "truncation": None, "decoder": None}
    elif rules.model == model["type"].replace("WordLevel", "WordPiece"):
        pipeline |= {"post_processor": saved.get("post_processor"), **rules.stages(values, saved)}
        vocabulary = {key: model[key] for key in ("vocab", "merges") if key in model}
        pipeline["model"] = {"type": rules.model, **pipeline.get("model", {}), **vocabulary}
    else:
        raise ValueError(
            f"{source}: a {name} has a {rules.model} model, but {_SAVED} holds a {model['type']} "
            f'model. To use that, set "tokenizer_class": "{classes.GENERIC}" in {_FIELDS}.'
        )

    model = pipeline["model"]
    ids = model["vocab"]
    if model["type"] == "Unigram":
        ids = {piece: index for index, (piece, _) in enumerate(ids)}
    elif model["type"] == "WordPiece" and model["unk_token"] not in ids:
        raise ValueError(f"{source}: the vocabulary lacks the unk_token {model['unk_token']}.")
    pipeline["added_tokens"] = added_tokens.numbered(rules, fields, pipeline, ids)
    if rules.has_template or pipeline["post_processor"] is None:
        ids = {token["content"]: token["id"] for token in pipeline["added_tokens"]}
        pipeline["post_processor"] = _template(source, rules, values, ids)
    return pipeline


def _has_flags(value: Any) -> bool:
    return isinstance(value, dict) and added_tokens.is_token(value)


def _template(source: str, rules: TokenizerClass, values: Json, ids: dict[str, int]) -> Json:
    special = {}

    def piece(word: str) -> Json:
        role, _, token_type = word.partition(":")
        stated = {"id": role, "type_id": int(token_type or 0)}
        if role in ("A", "B"):
            return {"Sequence": stated}
        if (token := values[f"{role}_token"]) not in ids:
            raise ValueError(f"{source}: the tokenizer needs a {role}_token, got {token!r}.")
        special[token] = {"id": token, "ids": [ids[token]], "tokens": [token]}
        return {"SpecialToken": stated | {"id": token}}

    return {
        "type": "TemplateProcessing",
        "single": list(map(piece, rules.single.split())),
        "pair": list(map(piece, rules.pair.split())),
        "special_tokens": special,
    }
