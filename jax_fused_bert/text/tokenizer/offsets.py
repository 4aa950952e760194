"""Finds the characters that each token stands for, which `tokenizers` 1.0 no longer tells.

The text is normalised a character at a time, so that each byte's origin is known. Whitespace
aside, the tokens then spell those bytes in order.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_fused_bert.text.tokenizer import classes
from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.characters import BYTE_SPELLING, WHITESPACE, Normalizer
from jax_fused_bert.text.tokenizer.classes import Json

_BYTES = {spelling: byte for byte, spelling in BYTE_SPELLING.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Besides marks, these may merge with what precedes them: Thai and Lao AM, Hangul's vowels and
# finals in all three forms, joiners, half-width voicing marks and skin tones.
_EXTENDERS = (
    "\u0e33\u0eb3\u1160-\u11ff\u314f-\u3163\u200c\u200d\uff9e\uff9f\uffc2-\uffdc"
    "\U0001f3fb-\U0001f3ff"
)
# How byte-level and SentencePiece vocabularies spell the space before a word.
_WORD_MARKS = "Ġ", "▁"
_SCRIPTS_WITHOUT_SPACES = "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"


class Spans(NamedTuple):
    """Where a text's tokens lie. One of whitespace alone is empty.

    Attributes:
      starts: The index of each token's first character.
      ends: The index after its last.
      continues: Whether it belongs to the same word as the token before.
    """

    starts: np.ndarray
    ends: np.ndarray
    continues: np.ndarray


class Aligner:
    """Locates the tokens of one tokenizer."""

    def __init__(self, pipeline: Json):
        model, steps = pipeline["model"], classes.steps(pipeline["pre_tokenizer"])
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self._normalize = Normalizer(pipeline["normalizer"])
        self._added = {token["id"]: token["content"] for token in pipeline["added_tokens"]}
        self._strip_left, self._strip_right = (
            {token["id"] for token in pipeline["added_tokens"] if token[flag]}
            for flag in ("lstrip", "rstrip")
        )
        self._has_words = model["type"] in ("WordPiece", "WordLevel")
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._has_byte_tokens = bool(model.get("byte_fallback"))
        if model["type"] == "Unigram":
            self._tokens = dict(enumerate(piece for piece, _ in model["vocab"]))
            self._unknown = model.get("unk_id")
        else:
            self._tokens = {index: token for token, index in model["vocab"].items()}
            self._unknown = model["vocab"].get(model.get("unk_token"))
        self._spaces = WHITESPACE
        if self._is_byte_level:  # A token may hold part of any other space.
            self._spaces = re.compile(r"\s", re.ASCII)
        elif not self._has_words:
            marks = "".join(step.get("replacement", "") for step in steps)
            self._spaces = re.compile(f"{WHITESPACE.pattern}|[▁{re.escape(marks)}]")
        self._spellings: dict[int, bytes] = {}
        if self._has_words:
            self._count_words = _word_counter(pipeline["pre_tokenizer"])

    def __call__(self, text: str, ids: Sequence[int]) -> Spans:
        """`ids` are all the text's tokens, with no special ones around them."""
        clusters = _clusters(text, [self._added[x] for x in self._added.keys() & set(ids)])
        forms = self._forms(clusters)
        bounds = self._match(b"".join(forms), ids)
        # An empty token lies where the next one begins.
        byte_ends = np.cumsum(np.fromiter(map(len, forms), int, len(forms)))
        edges = np.fromiter(itertools.accumulate(map(len, clusters), initial=0), int)
        starts = edges[np.searchsorted(byte_ends, bounds[:, 0], "right")]
        last = np.searchsorted(byte_ends, bounds[:, 1], "left")
        ends = np.where(bounds[:, 0] < bounds[:, 1], edges.take(last + 1, mode="clip"), starts)
        return Spans(starts, ends, self._continues(text, ids, starts.tolist(), ends.tolist()))

    def _forms(self, clusters: list[str]) -> list[bytes]:
        """Each one normalised, with a plain space for each of its spaces."""
        distinct = list(set(clusters))
        normalized = (self._spaces.sub(" ", x).encode() for x in self._normalize(*distinct))
        return list(map(dict(zip(distinct, normalized, strict=True)).__getitem__, clusters))

    def _spelling(self, token: int) -> bytes:
        """A token's bytes in the normalised text, without its spaces."""
        if token not in self._spellings:
            piece = self._tokens.get(token, "")
            if token in self._added:
                spelling = b"".join(self._forms(_clusters(self._added[token])))
            elif self._is_byte_level:
                spelling = piece.translate(_BYTES).encode("latin-1")
            elif self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
                spelling = bytes.fromhex(match[1])
            else:
                piece = piece.removeprefix(self._prefix).removesuffix(self._suffix)
                spelling = self._spaces.sub(" ", piece).encode()
            self._spellings[token] = b"".join(spelling.split())
        return self._spellings[token]

    def _match(self, stream: bytes, ids: Sequence[int]) -> np.ndarray:
        """The first byte of each token in the normalised text and its end, `[tokens, 2]`."""
        places = np.append(np.flatnonzero(np.frombuffer(stream, np.uint8) != 32), len(stream))
        letters, at, cuts = stream.replace(b" ", b""), 0, []
        for index, token in enumerate(ids):
            if token in self._strip_left:
                at = _after_spaces(letters, at)
            if letters.startswith(spelling := self._spelling(token), at):
                size = len(spelling)
            elif token == self._unknown and at < len(letters):
                size = self._unknown_size(stream, places[at], ids[index + 1 : index + 2])
            else:
                near = letters[at : at + 24].decode(errors="ignore")
                raise ValueError(
                    f"TextEncoder: cannot tell which characters the token {spelling!r} stands for, "
                    f"near {near!r}. This tokenizer changes a text in ways that are not followed."
                )
            cuts += [at, at + size]
            at = _after_spaces(letters, at + size) if token in self._strip_right else at + size
        first, stop = np.array(cuts, int).reshape(-1, 2).T
        return np.stack([places[first], np.where(first < stop, places[stop - 1] + 1, 0)], -1)

    def _unknown_size(self, stream: bytes, start: int, following: Sequence[int]) -> int:
        """The bytes of the word, or else of the run of characters, that no token spells."""
        # Within an unknown word, only an added token counts. The others may spell parts of it.
        sure = [x for x in following if x in self._added or not self._has_words]
        stop = b"".join(map(self._spelling, sure)) or b" "
        last = _character(stream, start)
        end = start + len(last.encode())
        while end < len(stream) and not stream.startswith((b" ", stop), end):
            character = _character(stream, end)
            if self._has_words and self._count_words(last + character) > 1:
                break
            last, end = character, end + len(character.encode())
        return end - start

    def _continues(
        self, text: str, ids: Sequence[int], starts: list[int], ends: list[int]
    ) -> np.ndarray:
        continues = np.zeros(len(ids), bool)
        for index in range(1, len(ids)):
            start, previous = starts[index], ends[index - 1]
            piece = "" if ids[index] in self._added else self._tokens.get(ids[index], "")
            if start < previous:
                continues[index] = True
            elif self._has_words:
                continues[index] = self._prefix and piece.startswith(self._prefix)
            elif start == previous < ends[index] and not piece.startswith(_WORD_MARKS):
                # Where the vocabulary cannot join it to a letter, the mark alone opens a word.
                continues[index] = self._tokens.get(ids[index - 1]) in _WORD_MARKS or (
                    starts[index - 1] < start and _joins(text[start - 1]) and _joins(text[start])
                )
        return continues


def _clusters(text: str, added: Sequence[str] = ()) -> list[str]:
    """The text's characters, each with those after it that a normalizer may merge with it.

    Added tokens are found before normalising, so nothing merges with the end of one.
    """
    marks = "".join(x for x in set(text) if unicodedata.category(x).startswith("M"))
    guards = "".join(f"(?<!{re.escape(token)})" for token in added)
    return re.findall(f"(?s).(?:(?=[{_EXTENDERS}{marks}]){guards}.)*", text)


def _character(stream: bytes, start: int) -> str:
    return stream[start : start + 4].decode(errors="ignore")[:1]


def _after_spaces(letters: bytes, start: int) -> int:
    """Skips the wide spaces that a byte-level tokenizer keeps, unless an added token takes them."""
    while WHITESPACE.match(character := _character(letters, start)):
        start += len(character.encode())
    return start


def _word_counter(pre_tokenizer: Json | None) -> Callable[[str], int]:
    """Asks `tokenizers`, whose punctuation is that of another release of Unicode than Python's."""
    model = {"type": "WordLevel", "vocab": {"A": 0}, "unk_token": "A"}
    backend = Backend({"version": "1.0", "pre_tokenizer": pre_tokenizer, "model": model})
    return functools.lru_cache(1 << 16)(lambda text: len(*backend.ids(text)))


@functools.lru_cache(maxsize=4096)
def _joins(character: str) -> bool:
    """Whether it forms one word with its like. Scripts that have no spaces do not show words."""
    is_wide = unicodedata.east_asian_width(character) == "W"
    lacks_spaces = is_wide or unicodedata.name(character, "").startswith(_SCRIPTS_WITHOUT_SPACES)
    return unicodedata.category(character)[0] in "LMN" and not lacks_spaces
