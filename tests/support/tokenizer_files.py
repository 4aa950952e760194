"""Tiny tokenizers of each kind, as the files that a checkpoint has."""

import itertools
import json

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text.settings import Settings
from jax_fused_bert.text.tokenizer import Tokenizer

BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
LETTERS = [*"abceqABé", "ab", "aa", "aaa"]
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}

_BYTES = [chr(x) for x in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144))]
_MERGES = ["a a", "a b", "Ġ a", "Ġ Ġ", "aa aa", "Ġ b", "b c", "Ċ Ċ", "' l", "'l l", "Ã ©", "1 1"]


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def added(content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"content": content, **off, **flags}


def _saved(model, special, **stages):
    tokens = [added(x, special=True) | {"id": index} for index, x in enumerate(special)]
    empty = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return (
        {"version": "1.0", "added_tokens": tokens, "model": model} | dict.fromkeys(empty) | stages
    )


def _word_piece(special):
    pieces = [*special, *LETTERS, *(f"##{x}" for x in LETTERS), *"<>[],中"]
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": _numbered(pieces),
    }
    return _saved(model, special, pre_tokenizer={"type": "BertPreTokenizer"})


WORD_PIECE = _word_piece(BERT_SPECIAL)
MPNET = _word_piece([*ROBERTA_SPECIAL, "[UNK]"])
BPE = _saved(
    {
        "type": "BPE",
        "vocab": _numbered([*ROBERTA_SPECIAL, *_BYTES, *(x.replace(" ", "") for x in _MERGES)]),
        "merges": _MERGES,
    },
    ROBERTA_SPECIAL,
    pre_tokenizer={"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
)
_PIECES = [*ROBERTA_SPECIAL, "▁", *LETTERS, *(f"▁{x}" for x in LETTERS), *"<>,中"]
UNIGRAM = _saved(
    {
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[x, -4 - index / 64] for index, x in enumerate(_PIECES)],
    },
    ROBERTA_SPECIAL,
    pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
)
BY_MODEL_TYPE = {
    "bert": WORD_PIECE,
    "distilbert": WORD_PIECE,
    "electra": WORD_PIECE,
    "mpnet": MPNET,
    "roberta": BPE,
    "modernbert": BPE,
    "qwen2": BPE,
    "qwen3": BPE,
    "xlm-roberta": UNIGRAM,
    "camembert": UNIGRAM,
}


def vocabulary_files(saved):
    """What an older checkpoint has in place of this tokenizer.json."""
    model = saved["model"]
    if model["type"] == "WordPiece":
        return {"tokenizer.json": None, "vocab.txt": "\n".join(model["vocab"]) + "\n"}
    merges = "\n".join(["#version: 0.2", *model["merges"]]) + "\n"
    return {"tokenizer.json": None, "vocab.json": model["vocab"], "merges.txt": merges}


def write(folder, model_type, fields=None, files=()):
    """Writes a tokenizer. `fields` go in tokenizer_config.json, and a file of None is left out."""
    contents = {
        "config.json": {"model_type": model_type},
        "tokenizer.json": BY_MODEL_TYPE.get(model_type),
        "tokenizer_config.json": fields,
    }
    folder.mkdir(exist_ok=True)
    for name, value in (contents | dict(files)).items():
        (folder / name).unlink(missing_ok=True)
        if value is not None:
            text = value if isinstance(value, str) else json.dumps(value)
            (folder / name).write_bytes(text.encode())
    return folder


def load(folder, limit=64, **settings):
    return Tokenizer(ModelFiles(folder), Settings(**settings), limit)


def rows(tokenizer, texts):
    """The ids and the token types of each text. Types that the model does not get are 0."""
    ids, bounds, types = tokenizer(texts, with_types=True)
    types = 0 * ids if types is None else types
    return [(ids[a:b].tolist(), types[a:b].tolist()) for a, b in itertools.pairwise(bounds)]


_FRAGMENTS = [
    *"aabc,.'1A中文é \n\t\0\u200b\u0301\u0323\u00a0\u3000\x1c▁ﬁ😀¿\u1100\u1161\u11a8",
    *(" ", " a", "ab ", " b c", "'ll", "\r\n", "a a", "abq", "🇫🇷", "The quick fox. ", "ΟΔΟΣ"),
    *("<q>", " <r> ", "<mask>", " <mask>", "[MASK]", "</s>", "[SEP] "),
]


def long_text(rng, length):
    """A text of about this length: runs, repeats and mixtures of what is hard to cut."""
    parts = []
    while sum(map(len, parts)) < length:
        fragments = rng.sample(_FRAGMENTS, rng.choice([1, 1, 2, 3, 8]))
        count = rng.randint(1, rng.choice([3, 30, length // 4]))
        parts += rng.choices(fragments, k=count) if rng.random() < 0.5 else fragments * count
    return "".join(parts)[:length]
