"""How `tokenizers` sees characters: which are spaces, and how it normalises and spells them."""

import re

from jax_fused_bert.text.tokenizer import classes
from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.classes import Json

# Unlike Python, `tokenizers` does not take the four separators from U+001C for whitespace.
WHITESPACE = re.compile(r"[^\S\x1c-\x1f]")

# A byte-level vocabulary spells each byte that is not printable as a character from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


class Normalizer:
    """A tokenizer's first stage alone, which release 1.0 shows only through the ids of bytes."""

    def __init__(self, normalizer: Json | None):
        vocabulary = {chr(BYTE_SPELLING.get(byte, byte)): byte for byte in range(256)}
        pipeline = {
            "version": "1.0",
            "normalizer": normalizer,
            "pre_tokenizer": classes.byte_level(add_prefix_space=False, use_regex=False),
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        self._backend = None if normalizer is None else Backend(pipeline)

    def __call__(self, *texts: str) -> list[str]:
        if self._backend is None:
            return list(texts)
        return [bytes(ids).decode() for ids in self._backend.ids(*texts)]
