"""Special and added tokens: which file states them, and the ids and flags that they get."""

from typing import Any

from jax_fused_bert.text.tokenizer.classes import Json, TokenizerClass

# Tokens that the vocabulary lacks are numbered in this order.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"
_NAMED = "model_specific_special_tokens"


def is_token(value: Any) -> bool:
    """A token is stated as its text, or as an object with its text and flags."""
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def with_decoder(fields: Json, special_map: Json, added: Json, saved: Json) -> Json:
    """The fields of tokenizer_config.json, with `added_tokens_decoder` made from the older files.

    Args:
      fields: The result of `with_newer_names`, which lacks that field.
      special_map: The contents of special_tokens_map.json, which overrule `fields`.
      added: The contents of added_tokens.json.
      saved: The contents of tokenizer.json, whose tokens overrule `added`.
    """
    # Of the tokens in tokenizer_config.json, only plain strings make one in `added` special.
    roles = {role: x for role in _ROLES if isinstance(x := fields.get(role), str)}
    extra = [x for x in fields.get(_EXTRA) or [] if isinstance(x, str)]
    fields = dict(fields)
    for name, value in special_map.items():
        if name in _ROLES:
            roles[name] = value and content(value)
        elif name == _EXTRA and isinstance(value, list):
            extra += map(content, value)
            special = [x if isinstance(x, str) else x | {"special": True} for x in value]
            value = [*(fields.get(name) or []), *special]
        elif name == _EXTRA and isinstance(value, dict):
            fields.pop(_EXTRA, None)
            name, value, extra = _NAMED, fields[_NAMED] | value, []
        fields[name] = value
    texts = {*roles.values(), *extra}
    tokens = {x: {"content": x, "special": x in texts, "normalized": x not in texts} for x in added}
    fields |= {role: tokens[text] for role, text in roles.items() if text in tokens}
    decoder = {index: tokens[text] for text, index in added.items()}
    decoder |= {token["id"]: token for token in saved.get("added_tokens", [])}
    return fields | {"added_tokens_decoder": decoder}


def numbered(rules: TokenizerClass, fields: Json, spec: Json, ids: dict[str, int]) -> list[Json]:
    """The added tokens of a tokenizer, as tokenizer.json lists them.

    As in transformers, the ids that the files state only give the order: a token has its id in
    the vocabulary, or else the next free one.

    Args:
      rules: Those of the tokenizer's class.
      fields: Its settings, with `added_tokens_decoder`.
      spec: The tokenizer so far, with any added tokens that it has already.
      ids: Its vocabulary.
    """
    named, extra = _special_tokens(rules, fields)
    tokens = {token["content"]: _entry(token) for token in spec.get("added_tokens", [])}
    # A token that is stated again gets the new flags, but stays special.
    special = {*map(content, named), *(text for text in tokens if tokens[text]["special"])}
    decoder = sorted(fields["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    new = [token for _, token in decoder]
    listed = {*tokens, *map(content, new)}
    for token in named + extra:
        if content(token) not in listed and token not in new:
            new.append(token)
    tokens |= {content(token): _entry(token, content(token) in special) for token in new}
    if rules.resets_flags:
        tokens |= {content(token): _entry(content(token)) for token in named + extra}
    tokens.pop("", None)
    outside = [text for text in tokens if text not in ids]
    ids = ids | {text: index for index, text in enumerate(outside, len(spec["model"]["vocab"]))}
    return [token | {"id": ids[text]} for text, token in tokens.items()]


def with_newer_names(fields: Json) -> Json:
    """The fields of tokenizer_config.json, with the special tokens that have no role gathered."""
    fields = dict(fields)
    if _OLDER_EXTRA in fields and not fields.get(_EXTRA):
        fields[_EXTRA] = fields.pop(_OLDER_EXTRA)
    custom = [name for name in fields if name.endswith("_token") and name not in _ROLES]
    named = {name: fields.pop(name) for name in custom if isinstance(fields[name], str)}
    if isinstance(fields.get(_EXTRA), dict):
        named |= fields.pop(_EXTRA)
    return fields | {_NAMED: named or fields.get(_NAMED) or {}}


def special_ids(rules: TokenizerClass, fields: Json, tokens: list[Json]) -> frozenset[int]:
    """transformers' `all_special_ids`, from the result of `numbered`."""
    named, extra = _special_tokens(rules, fields)
    texts = set(map(content, named + extra))
    return frozenset(token["id"] for token in tokens if token["content"] in texts)


def _special_tokens(rules: TokenizerClass, fields: Json) -> tuple[list[Any], list[Any]]:
    """Those that have a role or a name, and the others."""
    fields = {**rules.defaults, **fields}
    if rules.mask_lstrip and isinstance(mask := fields["mask_token"], str):
        fields["mask_token"] = {"content": mask, "lstrip": True}
    named = dict.fromkeys(_ROLES) | {k: x for k, x in fields.items() if k.endswith("_token")}
    extra = fields.get(_EXTRA, fields.get(_OLDER_EXTRA)) or []
    return list(filter(is_token, (named | fields[_NAMED]).values())), list(extra)


def _entry(token: str | Json, is_special: bool = False) -> Json:
    """A token with all its flags."""
    if isinstance(token, str):
        token = {"content": token, "special": True}
    flags = {name: token.get(name, default) for name, default in _FLAGS.items()}
    flags["special"] |= is_special
    normalized = token.get("normalized", not flags["special"])
    return {"content": token["content"], "normalized": normalized, **flags}
