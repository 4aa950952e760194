"""BERT's tokenizer for an older checkpoint, which has a vocab.txt and no tokenizer.json."""

from typing import Any

from jax_fused_bert.bert.files import ModelFiles

# Other classes read a vocab.txt too, but split words in their own ways.
_CLASSES = "BertTokenizer", "DistilBertTokenizer"
_SPECIAL = "unk", "cls", "sep", "pad", "mask"
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def word_piece_spec(files: ModelFiles, config: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer.json would hold, given the fields of tokenizer_config.json."""
    model = files.json("config.json", required=False)
    by_model = "BertTokenizer" if model.get("model_type") in (None, "bert", "distilbert") else ""
    kind = config.get("tokenizer_class") or model.get("tokenizer_class") or by_model
    if kind.removesuffix("Fast") not in _CLASSES or (path := files.find("vocab.txt")) is None:
        raise FileNotFoundError(
            f"{files.name} has no tokenizer.json, nor the vocab.txt of a BertTokenizer. Pass "
            "tokenizer= with a model that has."
        )
    with path.open(encoding="utf-8-sig") as lines:
        vocabulary = {line.rstrip("\n"): index for index, line in enumerate(lines)}
    stated = files.json("special_tokens_map.json", required=False) | config
    names = {role: stated.get(f"{role}_token") or f"[{role.upper()}]" for role in _SPECIAL}
    names = {role: x["content"] if isinstance(x, dict) else x for role, x in names.items()}
    for role in ("unk", "cls", "sep"):
        if names[role] not in vocabulary:
            raise ValueError(f"{files.name}: vocab.txt lacks the token {names[role]}.")

    added = {
        index: {"content": word, "normalized": True}
        for word, index in files.json("added_tokens.json", required=False).items()
    }
    added |= {
        vocabulary[x]: {"content": x, "special": True} for x in names.values() if x in vocabulary
    }
    added |= {int(index): x for index, x in config.get("added_tokens_decoder", {}).items()}
    return {
        "version": "1.0",
        "added_tokens": [_FLAGS | added[index] | {"id": index} for index in sorted(added)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            **{role: [names[role], vocabulary[names[role]]] for role in ("cls", "sep")},
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": names["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
