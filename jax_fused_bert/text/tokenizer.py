"""Turns texts into token ids, with no padding."""

import itertools
import json
from typing import NamedTuple

import numpy as np

from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.text.settings import Settings


class Tokens(NamedTuple):
    """Texts laid end to end on the host, as `Bert.packed` takes them."""

    input_ids: np.ndarray
    cu_seqlens: np.ndarray


class Tokenizer:
    """A checkpoint's tokenizer, set to cut texts as sentence-transformers does."""

    def __init__(self, files: ModelFiles, settings: Settings):
        # Releases of `tokenizers` differ in how settings are changed, but not in their format.
        spec = files.json("tokenizer.json")
        # The file's own padding and truncation are whatever was last used before it was saved.
        spec["padding"] = None
        spec["truncation"] = {
            "max_length": settings.max_length,
            "direction": settings.truncation_side.title(),
            "strategy": "LongestFirst",
            "stride": 0,
        }
        if settings.lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [spec.get("normalizer")])]
            spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        tokenizer = import_extra("tokenizers").Tokenizer.from_str(json.dumps(spec))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
            self._encode = tokenizer.compile().encode_batch
        else:
            self._encode = tokenizer.encode_batch_fast

    def __call__(self, texts: list[str]) -> Tokens:
        ids = [encoding.ids for encoding in self._encode(texts)]
        cu_seqlens = np.cumsum([0, *map(len, ids)], dtype=np.int32)
        flat = np.fromiter(itertools.chain.from_iterable(ids), np.int32, int(cu_seqlens[-1]))
        return Tokens(flat, cu_seqlens)
