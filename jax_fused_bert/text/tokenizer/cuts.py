"""Finds where a long text can be cut, so that its pieces give the tokens of the whole.

A cut is safe if no token can lie across it, and nothing far from it changes that. It is judged
from the characters around it, and only for stages that are known to look no further. A text with
no safe cut stays whole.
"""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax_fused_bert.text.tokenizer import classes
from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.characters import BYTE_SPELLING, WHITESPACE, Normalizer
from jax_fused_bert.text.tokenizer.classes import Json

_LONGEST_PIECE = 1 << 15
# How far the normalizers and pre-tokenizers below look to either side, in characters.
_REACH = 8
_LOCAL_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled"),
    *("Prepend", "Strip", "StripAccents"),
}
_LOCAL_PATTERNS = " {2,}", " +", r"\s+", r"\s"
_DROP_WHITESPACE = "BertPreTokenizer", "Whitespace", "WhitespaceSplit"
# The pre-tokenizers with which a word's characters reach the model as `_for_model` spells them.
_PLAIN_PRE_TOKENIZERS = {
    *((name,) for name in (*_DROP_WHITESPACE, "ByteLevel", "Metaspace")),
    ("WhitespaceSplit", "Metaspace"),
    ("Qwen2", "ByteLevel"),
    (),
}
_WHOLE_WORD_OPTIONS = "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges", "dropout"
# The places that are tried before the search moves on, at the edges of words and anywhere.
_TRIES = 24
# Whether a cut may be inside a word, and the characters read for each that must be left
# after normalising.
_ATTEMPTS = (False, 2), (True, 2), (False, 32)
_WORD_EDGE = re.compile(r"\b")


class Piece(NamedTuple):
    """Part of a text. Its tokens are those of `text`, less the first as many as `context` has.

    Attributes:
      text: The part, after its context.
      context: What came just before the cut, so that the part is not taken for a text's start.
    """

    text: str
    context: str


class _Lexicon:
    """A set of tokens, to look for in a text."""

    def __init__(self, tokens: Iterable[str]):
        self._tokens = set(tokens) - {""}
        self._longest_by_start = {x[:2]: len(x) for x in sorted(self._tokens, key=len)}
        self.longest = max(self._longest_by_start.values(), default=0)

    def lies_across(self, left: str, right: str) -> bool:
        text, cut = left + right, len(left)
        return any(
            text[start:end] in self._tokens
            for start in reversed(range(max(cut - self.longest, 0), cut))
            for end in range(
                cut + 1, start + self._longest_by_start.get(text[start : start + 2], 0) + 1
            )
        )

    def occurs_in(self, text: str) -> bool:
        return any(token in text for token in self._tokens)


class Cutter:
    """Cuts texts for one tokenizer."""

    def __init__(self, pipeline: Json, backend: Backend, splits_special: bool):
        self._backend = backend
        self._model = {k: x for k, x in pipeline["model"].items() if k not in ("vocab", "merges")}
        self._has_normalizer = pipeline["normalizer"] is not None
        self._is_local = all(map(_is_local, classes.steps(pipeline["normalizer"])))
        self._normalize = Normalizer(pipeline["normalizer"])
        self._steps = classes.steps(pipeline["pre_tokenizer"])
        self._names = tuple(map(_name, self._steps))
        self._drops_whitespace = bool(self._names) and self._names[0] in _DROP_WHITESPACE

        added = pipeline["added_tokens"]
        raw = [x for x in added if not (x["normalized"] and self._has_normalizer)]
        normalized = [x for x in added if x["normalized"] and self._has_normalizer]
        self._raw = _Lexicon(x["content"] for x in raw)
        self._raw_characters = {character for x in raw for character in x["content"]}
        self._normalized = _Lexicon(self._normalize(*(x["content"] for x in normalized)))
        # These are matched wherever they stand, unless another added token lies across their start.
        is_sure = not splits_special and not any(x["single_word"] for x in raw)
        self._sure = tuple(x["content"] for x in raw if is_sure)
        # These take in a run of whitespace, however long. A normalised one may be in any text.
        self._stripping = [x["content"] for x in raw if x["lstrip"] or x["rstrip"]]
        self._stripping += ["" for x in normalized if x["lstrip"] or x["rstrip"]]
        self._reach = _REACH + max(self._raw.longest, self._normalized.longest)

    def pieces(self, text: str, size: int, from_end: bool) -> Iterator[Piece]:
        """The text's pieces from one of its ends. The first has about `size` characters."""
        may_strip = functools.cache(lambda: any(token in text for token in self._stripping))
        edge, margin = len(text) if from_end else 0, 0
        while edge != (0 if from_end else len(text)):
            cut, next_margin = self._next_cut(text, edge, -size if from_end else size, may_strip)
            start, end, context = (cut, edge, next_margin) if from_end else (edge, cut, margin)
            yield Piece(self._squeeze(text[start - context : end]), text[start - context : start])
            edge, margin, size = cut, next_margin, min(2 * size, _LONGEST_PIECE)

    def _next_cut(
        self, text: str, edge: int, step: int, may_strip: Callable[[], bool]
    ) -> tuple[int, int]:
        """A cut at least a step from `edge`, or the text's end, and the context that it needs."""
        while self._is_local and 0 < (near := edge + step) < len(text):
            end = near + abs(step) // 2
            edges = (match.start() for match in _WORD_EDGE.finditer(text, near, end))
            places = [*itertools.islice(edges, _TRIES), *range(near, min(near + _TRIES, end))]
            for (inside_word, room), cut in itertools.product(_ATTEMPTS, places):
                reach = self._reach + (self._word_reach if inside_word else 0)
                if (margin := room * reach) <= cut:
                    left, right = text[cut - margin : cut], text[cut : cut + margin]
                    if self._is_safe(left, right, reach, inside_word, may_strip):
                        return cut, margin
            step *= 2
        return (0 if step < 0 else len(text)), 0

    def _is_safe(
        self, left: str, right: str, reach: int, inside_word: bool, may_strip: Callable[[], bool]
    ) -> bool:
        if not right or unicodedata.category(right[0]).startswith("M"):
            return False
        before, both = self._normalize(left, left + right)
        after = both[len(before) :]
        if not both.startswith(before) or min(len(before), len(after)) < reach:
            return False
        if self._raw.lies_across(left, right) or self._normalized.lies_across(before, after):
            return False
        if before[-1].isspace() and not self._drops_whitespace and may_strip():
            return False
        if inside_word:
            has_added = self._raw.occurs_in(left + right) or self._normalized.occurs_in(both)
            if has_added or not self._model_splits(left, before, after):
                return False
        elif not (self._ends_word(before[-1], after[0]) or right.startswith(self._sure)):
            return False
        # A pre-tokenizer's pattern, or a token that must be a whole word, may look past the cut.
        alone, together = self._backend.ids(left, left + right)
        return together[: len(alone)] == alone

    def _ends_word(self, last: str, following: str) -> bool:
        """Whether the first pre-tokenizer always splits between two normalised characters."""
        if not self._steps:
            return False
        name, step = self._names[0], self._steps[0]
        if name == "BertPreTokenizer" and any(map(_is_punctuation, (last, following))):
            return True
        if self._drops_whitespace:
            return bool(WHITESPACE.search(last + following))
        splits = step.get("use_regex", True) and step.get("split", True)
        at_spaces = name in ("ByteLevel", "Metaspace", "Qwen2") and splits
        return at_spaces and following == " " and not last.isspace()

    def _model_splits(self, left: str, before: str, after: str) -> bool:
        """Whether the model's tokens up to a cut inside a word are the same whatever follows."""
        if self._model["type"] == "WordPiece":
            # A word that is too long already is one unknown token, wherever it ends.
            is_one_word = not WHITESPACE.search(before) and len(*self._backend.ids(left)) == 1
            return self._drops_whitespace and len(self._names) == 1 and is_one_word
        if (vocabulary := self._vocabulary) is None:
            return False
        return not vocabulary.lies_across(self._for_model(before), self._for_model(after))

    @functools.cached_property
    def _word_reach(self) -> int:
        if self._model["type"] == "WordPiece":
            return self._model["max_input_chars_per_word"]
        return self._vocabulary.longest if self._vocabulary else 0

    @functools.cached_property
    def _vocabulary(self) -> _Lexicon | None:
        """The model's tokens, if it splits a word wherever none of them lies across."""
        prefixes_words = self._names[:1] == ("Qwen2",) and self._steps[-1].get("add_prefix_space")
        if (
            self._model["type"] not in ("BPE", "Unigram")
            or any(map(self._model.get, _WHOLE_WORD_OPTIONS))
            or self._names not in _PLAIN_PRE_TOKENIZERS
            or prefixes_words
        ):
            return None
        return _Lexicon(self._backend.vocabulary())

    def _for_model(self, text: str) -> str:
        """Normalised text as the vocabulary spells it."""
        if "ByteLevel" in self._names:
            return text.encode().decode("latin-1").translate(BYTE_SPELLING)
        if "Metaspace" in self._names:
            spaced = WHITESPACE.sub(" ", text) if self._drops_whitespace else text
            return spaced.replace(" ", self._steps[-1]["replacement"])
        return text

    def _squeeze(self, text: str) -> str:
        """Shortens the runs of characters that the normalizer removes, in which no cut is safe."""
        if len(text) <= 2 * _LONGEST_PIECE or not (self._is_local and self._has_normalizer):
            return text
        characters = list(set(text) - self._raw_characters)
        nothing, *results = self._normalize("00", *(f"0{x}0" for x in characters))
        removed = "".join(x for x, y in zip(characters, results, strict=True) if y == nothing)
        if not removed:
            return text
        one = f"[{re.escape(removed)}]"
        return re.sub(f"({one}{{{_REACH}}}){one}+", r"\1", text)


def _is_local(normalizer: Json) -> bool:
    if normalizer["type"] == "Replace":
        pattern = normalizer["pattern"]
        return len(pattern.get("String", "")) == 1 or pattern.get("Regex") in _LOCAL_PATTERNS
    if normalizer["type"] == "Sequence":
        return all(map(_is_local, classes.steps(normalizer)))
    return normalizer["type"] in _LOCAL_NORMALIZERS


def _name(pre_tokenizer: Json) -> str:
    return "Qwen2" if pre_tokenizer == classes.QWEN2_SPLIT else pre_tokenizer["type"]


def _is_punctuation(character: str) -> bool:
    """True only where old and new releases of Unicode agree, since `tokenizers` has its own."""
    categories = (x.category(character) for x in (unicodedata, unicodedata.ucd_3_2_0))
    return character in string.punctuation or all(x.startswith("P") for x in categories)
