"""Turns texts, or pairs of them, into token ids with no padding."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks
from jax_fused_bert.text.settings import Settings
from jax_fused_bert.text.word_piece import word_piece_spec

Text = str | tuple[str, str]

# Every file that a tokenizer may have.
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)


class Tokens(NamedTuple):
    """Texts laid end to end on the host, as `Bert.packed` takes them."""

    input_ids: np.ndarray
    cu_seqlens: np.ndarray
    token_type_ids: np.ndarray | None = None


class Tokenizer:
    """A checkpoint's tokenizer, set to cut texts as sentence-transformers does.

    Attributes:
      max_length: The tokens that a text is cut to: at most the model's `positions`. It may be
        assigned.
      files: The contents of the tokenizer's files, by name. Written to a folder that has no other
        of `FILES`, they give the same tokenizer. They hold the checkpoint's own length limit.
    """

    def __init__(self, files: ModelFiles, settings: Settings, positions: int):
        config = files.json("tokenizer_config.json", required=False)
        stated = settings.max_length or config.get("model_max_length") or config.get("max_len")
        limit = checks.number(
            files.name, "the length limit", min(stated or positions, positions), 1
        )
        self.files = {name: path.read_bytes() for name in FILES if (path := files.find(name))}
        self._gives_types = "token_type_ids" in config.get("model_input_names", ["token_type_ids"])
        side = config.get("truncation_side", "right")
        checks.choice(files.name, "truncation_side", side, ["left", "right"])

        # Releases of `tokenizers` differ in how settings are changed, but not in their format.
        spec = files.json("tokenizer.json", required=False) or word_piece_spec(files, config)
        # The file's own padding and truncation are whatever was last used before it was saved.
        spec["padding"] = None
        spec["truncation"] = {
            "direction": side.title(),
            "strategy": "LongestFirst",
            "stride": 0,
        }
        if settings.lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [spec.get("normalizer")])]
            spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        self._spec = spec
        self.max_length = int(limit)

    @property
    def max_length(self) -> int:
        return self._spec["truncation"]["max_length"]

    @max_length.setter
    def max_length(self, limit: int) -> None:
        self._spec["truncation"]["max_length"] = limit
        tokenizer = import_extra("tokenizers").Tokenizer.from_str(json.dumps(self._spec))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
            self._encode = tokenizer.compile().encode_batch
        else:
            self._encode = tokenizer.encode_batch_fast

    def __call__(self, texts: Sequence[Text], with_types: bool = False) -> Tokens:
        encodings = self._encode(texts)
        ids = [encoding.ids for encoding in encodings]
        cu_seqlens = np.cumsum([0, *map(len, ids)], dtype=np.int32)

        def flat(rows: Any) -> np.ndarray:
            return np.fromiter(itertools.chain.from_iterable(rows), np.int32, int(cu_seqlens[-1]))

        if with_types and self._gives_types:
            return Tokens(flat(ids), cu_seqlens, flat(encoding.type_ids for encoding in encodings))
        return Tokens(flat(ids), cu_seqlens)

    def prompt_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before a text, with the special ones that open it."""
        if not prompt:
            return 0
        alone, empty = (encoding.ids for encoding in self._encode([prompt, ""]))
        return len(alone) - (bool(empty) and alone[-1] == empty[-1])
