"""How `tokenizers` sees characters: which it splits at, and how it normalises and spells them."""

import re
import string
import unicodedata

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


def is_punctuation(character: str) -> bool:
    """True only where old and new releases of Unicode agree, since `tokenizers` has its own."""
    categories = (x.category(character) for x in (unicodedata, unicodedata.ucd_3_2_0))
    return character in string.punctuation or all(x.startswith("P") for x in categories)
