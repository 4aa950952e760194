"""Sentence embeddings from a checkpoint, as sentence-transformers computes them."""

import collections
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused_bert import registry
from jax_fused_bert.bert import Bert
from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks
from jax_fused_bert.text import batching, pooling
from jax_fused_bert.text.settings import Settings, read_settings
from jax_fused_bert.text.tokenizer import Tokenizer, Tokens

_TEXTS_PER_CHUNK = 4096
# Batches that the device may still be working on while the next chunk is tokenised.
_BATCHES_IN_FLIGHT = 8
_SECONDS_BEFORE_PROGRESS_BAR = 3


class TextEncoder:
    """Embeds texts with a sentence-transformers model, or with a plain BERT by mean pooling.

    Args:
      name_or_folder: A folder, or else the name of a model on the Hugging Face Hub.
      dtype: What the model computes in; by default float16 on a GPU and float32 elsewhere.
      quantize: "int8" or "fp8" to run the layers in 8 bits, as `Bert.quantize` does.

    Attributes:
      model: The `Bert` that it runs.

    Example:
      >>> encoder = fb.TextEncoder("sentence-transformers/all-MiniLM-L6-v2")
      >>> encoder.encode(["A cat sat on the mat.", "Stocks fell."]).shape
      (2, 384)
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        quantize: str | None = None,
    ):
        checks.choice("TextEncoder", "quantize", quantize, [None, "int8", "fp8"])
        on_gpu = jax.default_backend() == "gpu"
        if dtype is None:
            dtype = jnp.float16 if on_gpu else jnp.float32
        self.model = Bert.from_pretrained(name_or_folder, dtype)
        if quantize is not None:
            self.model = self.model.quantize(quantize)
        files = ModelFiles(name_or_folder)
        self._settings = read_settings(files, self.model.config.max_position_embeddings)
        self._tokenizer = Tokenizer(files, self._settings)
        self._capacities = batching.capacities(on_gpu, self.max_seq_length)

    @property
    def max_seq_length(self) -> int:
        """The tokens that a text is cut to, special ones included."""
        return self._settings.max_length

    @property
    def dimension(self) -> int:
        """The length of an embedding."""
        return len(self._settings.pooling_modes) * self.model.config.hidden_size

    def encode(self, texts: str | Iterable[str], *, show_progress_bar: bool = True) -> np.ndarray:
        """Embeds each text.

        Args:
          texts: Any iterable of strings, or one string.
          show_progress_bar: Whether work that takes more than a few seconds shows its progress.

        Returns:
          float32 `[texts, dimension]` in the order given, or `[dimension]` for one string.
        """
        if isinstance(texts, str):
            return self.encode([texts], show_progress_bar=False)[0]
        parts = [np.empty((0, self.dimension), np.float32)]
        with import_extra("tqdm").tqdm(
            total=operator.length_hint(texts) or None,
            unit="text",
            delay=_SECONDS_BEFORE_PROGRESS_BAR,
            disable=not show_progress_bar,
        ) as progress:
            for embeddings, count in _run_ahead(self._launch(texts), _BATCHES_IN_FLIGHT):
                # The copy lets go of the batch's unused rows.
                parts.append(np.asarray(embeddings)[:count].copy())
                progress.update(count)
        return np.concatenate(parts)

    def kernels_used(self, texts: str | Iterable[str]) -> dict[str, list[str]]:
        """What `fb.kernels_used` says of the programs that `encode(texts)` runs."""
        by_shape = {batch.input_ids.shape: batch for batch, _ in self._batches(texts)}
        return registry.kernels_used(
            lambda model: [_embed(model, batch, self._settings) for batch in by_shape.values()],
            self.model,
        )

    def _batches(self, texts: str | Iterable[str]) -> Iterator[tuple[Tokens, int]]:
        for chunk in _chunks(texts):
            tokens = self._tokenizer(chunk)
            if (highest := tokens.input_ids.max(initial=0)) >= self.model.config.vocab_size:
                raise ValueError(
                    f"TextEncoder: the tokenizer gave the id {highest}, but the model's vocab_size "
                    f"is {self.model.config.vocab_size}."
                )
            yield from batching.batches(tokens, self._capacities)

    def _launch(self, texts: Iterable[str]) -> Iterator[tuple[jax.Array, int]]:
        """Starts each batch on the device, and yields its future result and its count of texts."""
        for batch, count in self._batches(texts):
            embeddings = _embed(self.model, batch, self._settings)
            embeddings.copy_to_host_async()
            yield embeddings, count


@functools.partial(jax.jit, static_argnames="settings")
def _embed(model: Bert, batch: Tokens, settings: Settings) -> jax.Array:
    input_ids, cu_seqlens = map(jnp.asarray, batch)
    states = model.packed(input_ids, cu_seqlens, max_seqlen=settings.max_length).last_hidden_state
    return pooling.pool(states, cu_seqlens, settings.pooling_modes, settings.normalize)


def _chunks(texts: str | Iterable[str]) -> Iterator[list[str]]:
    if not isinstance(texts, Iterable):
        raise TypeError(
            f"TextEncoder: texts must be a string or an iterable of strings, got "
            f"{type(texts).__name__}."
        )
    stream = iter([texts] if isinstance(texts, str) else texts)
    for start in itertools.count(0, _TEXTS_PER_CHUNK):
        if not (chunk := list(itertools.islice(stream, _TEXTS_PER_CHUNK))):
            return
        for index, text in enumerate(chunk, start):
            if not isinstance(text, str):
                raise TypeError(
                    f"TextEncoder: texts[{index}] must be a string, got {type(text).__name__}."
                )
        yield chunk


def _run_ahead(
    results: Iterator[tuple[jax.Array, int]], lead: int
) -> Iterator[tuple[jax.Array, int]]:
    """The same results, each handed on only once `lead` more have been started."""
    waiting = collections.deque(itertools.islice(results, lead))
    for result in results:
        waiting.append(result)
        yield waiting.popleft()
    yield from waiting
