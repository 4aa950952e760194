"""Embeddings and logits of texts, as sentence-transformers computes them."""

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused_bert import registry
from jax_fused_bert.bert import Bert, checkpoint
from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks
from jax_fused_bert.text import batching, pipeline, runner, saving
from jax_fused_bert.text.chunks import chunks
from jax_fused_bert.text.modules import read_modules
from jax_fused_bert.text.origin import CLASSIFIER, Origin, unrounded_arrays
from jax_fused_bert.text.settings import (
    CROSS_ENCODER,
    SENTENCE_TRANSFORMER,
    optional_size,
    read_settings,
)
from jax_fused_bert.text.tokenizer import Text, Tokenizer, Tokens

# The tokenizer uses all cores and frees the GIL, but reading its results does neither. With several
# chunks under way, the two overlap.
_CHUNKS_AHEAD = 3
_SECONDS_BEFORE_PROGRESS_BAR = 3


class TextEncoder:
    """Embeds texts with a checkpoint, or scores them if it is a classifier or a reranker.

    Args:
      name_or_folder: A folder, or else the name of a model on the Hugging Face Hub.
      dtype: What the model computes in; by default float16 on a GPU and float32 elsewhere.
      quantize: "int8" or "fp8" to run the layers in 8 bits, as `Bert.quantize` does.
      revision: A branch, tag or commit on the Hub.
      tokenizer: Another folder or name to take the tokenizer from. Its pooling, prompts and
        limits come with it, if the model's folder has none.
      devices: Those that take turns at the batches; all local ones by default.
      max_seq_length: The tokens that a text is cut to, in place of the checkpoint's limit.
      truncate_dim: The length that an embedding is cut to, in place of the checkpoint's.

    Example:
      >>> encoder = fb.TextEncoder("sentence-transformers/all-MiniLM-L6-v2")
      >>> encoder.encode(["A cat sat on the mat.", "Stocks fell."]).shape
      (2, 384)
    """

    # Assigning a setting that we lack is then an AttributeError, and not silently without effect.
    __slots__ = (
        "__weakref__",
        "_devices",
        "_limit",
        "_modules",
        "_origin",
        "_pooler",
        "_runner",
        "_settings",
        "_stated_limit",
        "_tokenizer",
    )

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        quantize: str | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        devices: Sequence[jax.Device] | None = None,
        max_seq_length: int | None = None,
        truncate_dim: int | None = None,
    ):
        checks.choice("TextEncoder", "quantize", quantize, [None, "int8", "fp8"])
        self._devices = list(jax.local_devices() if devices is None else devices)
        if not self._devices:
            raise ValueError("TextEncoder: devices must not be empty.")
        if dtype is None:
            dtype = jnp.float16 if self._on_gpu else jnp.float32
        files = ModelFiles(name_or_folder, revision)
        tokenizer_files = files if tokenizer is None else ModelFiles(tokenizer)
        self._settings = read_settings(files)
        self._origin = Origin.of(files, revision, self._settings.kind)
        if self._settings.kind is None and tokenizer is not None:
            files, self._settings = tokenizer_files, read_settings(tokenizer_files)
        with jax.default_device(self._devices[0]):
            model = self._origin.load(dtype)
            if quantize is not None:
                model = model.quantize(quantize)
            width = model.config.hidden_size
            self._pooler, self._modules = read_modules(files, self._settings, width)
        self._tokenizer = Tokenizer(tokenizer_files, self._settings, model.config.max_length)
        self._limit = self._stated_limit = self._tokenizer.max_length
        self.model = model
        self.max_seq_length = max_seq_length
        if truncate_dim is not None:
            self.truncate_dim = truncate_dim

    @property
    def model(self) -> Bert:
        """The `Bert` that it runs, with the checkpoint's head. Assign another after fine-tuning."""
        return self._runner.model

    @model.setter
    def model(self, model: Bert) -> None:
        if not isinstance(model, Bert):
            raise TypeError(f"TextEncoder: model must be a Bert, got {type(model).__name__}.")
        if self._pooler.width not in (None, model.config.hidden_size):
            raise ValueError(
                f"TextEncoder: its Dense module needs a model with a hidden_size of "
                f"{self._pooler.width}, got {model.config.hidden_size}."
            )
        self._cut_to(min(self._limit, model.config.max_length))
        self._runner = runner.Runner(model, self._pooler, self._devices)

    @property
    def max_seq_length(self) -> int:
        """The tokens that a text is cut to, special ones included: at most the model's positions.

        Assigning None restores the checkpoint's limit.
        """
        return self._tokenizer.max_length

    @max_seq_length.setter
    def max_seq_length(self, value: int | None) -> None:
        limit = optional_size("TextEncoder", "max_seq_length", value)
        positions = self.model.config.max_length
        if limit is not None and limit > positions:
            raise ValueError(
                f"TextEncoder: max_seq_length must be at most the model's {positions} positions, "
                f"got {limit}."
            )
        self._cut_to(limit or min(self._stated_limit, positions))
        self._limit = limit or self._stated_limit

    @property
    def truncate_dim(self) -> int | None:
        """The length that an embedding is cut to, or None if it stays whole."""
        return self._settings.truncate_dim

    @truncate_dim.setter
    def truncate_dim(self, value: int | None) -> None:
        length = optional_size("TextEncoder", "truncate_dim", value)
        self._settings = self._settings._replace(truncate_dim=length)

    @property
    def dimension(self) -> int:
        """The length of an embedding."""
        whole = self._pooler.dimension(self.model.config.hidden_size)
        return min(self.truncate_dim or whole, whole)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        show_progress_bar: bool = True,
    ) -> np.ndarray:
        """Embeds each text.

        Args:
          texts: Any iterable of strings, or one string.
          prompt: What to put before each text; the checkpoint's default prompt if None.
          prompt_name: In place of `prompt`, the name of one of the checkpoint's.
          normalize_embeddings: Whether to scale to length 1, even if the checkpoint does not.
          show_progress_bar: Whether work that takes more than a few seconds shows its progress.

        Returns:
          float32 `[texts, dimension]` in the order given, or `[dimension]` for one string.
        """
        parts = self.encode_batches(
            texts,
            prompt=prompt,
            prompt_name=prompt_name,
            normalize_embeddings=normalize_embeddings,
            show_progress_bar=show_progress_bar,
        )
        return _gather(parts, texts, self.dimension)

    def encode_batches(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        show_progress_bar: bool = True,
    ) -> Iterator[np.ndarray]:
        """Yields the rows of `encode` a few at a time, in bounded memory."""
        prompt = self._settings.prompt(prompt, prompt_name, SENTENCE_TRANSFORMER)
        batches, dimension = self._batches(texts, prompt, pairs=False), self.dimension
        for rows in self._run(self._embedder(prompt), batches, texts, show_progress_bar):
            rows = rows[:, :dimension]
            if normalize_embeddings:
                rows = rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12)
            yield rows

    def predict(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        show_progress_bar: bool = True,
    ) -> np.ndarray:
        """The logits of a classifier or a reranker, with no sigmoid or softmax.

        Args:
          texts: Any iterable of strings or of pairs such as `(query, passage)`, or one string.
          prompt: As in `encode`, as are the other arguments. It goes before a pair's first text.

        Returns:
          float32 `[texts, labels]`. It has no first axis for one string, and no last for one label.
        """
        if (head := self.model.config.head) != CLASSIFIER:
            raise ValueError(
                f"TextEncoder: predict needs a model with a {CLASSIFIER} head, got {head}. Use "
                "encode for embeddings, and Bert for other heads."
            )
        prompt = self._settings.prompt(prompt, prompt_name, CROSS_ENCODER)
        batches = self._batches(texts, prompt, pairs=True)
        classify = functools.partial(runner.classify, max_length=self.max_seq_length)
        labels = self.model.config.num_labels
        logits = _gather(self._run(classify, batches, texts, show_progress_bar), texts, labels)
        return logits[..., 0] if labels == 1 else logits

    def tokenize(self, texts: str | Iterable[Text]) -> dict[str, np.ndarray]:
        """Texts or pairs as a batch for `model(**batch)`, padded on the right to the longest."""
        tokens = self._tokenize(list(itertools.chain(*chunks(texts, pairs=True))), pairs=True)
        return batching.padded(tokens, self.model.config.pad_token_id)

    def kernels_used(self, texts: str | Iterable[str]) -> dict[str, list[str]]:
        """What `fb.kernels_used` says of the programs that `encode(texts)` runs."""
        prompt = self._settings.prompt(None, None, SENTENCE_TRANSFORMER)
        by_shape = {x.input_ids.shape: x for x, _ in self._batches(texts, prompt, pairs=False)}
        embed = self._embedder(prompt)
        return registry.kernels_used(
            lambda model: [embed(model, self._pooler, batch) for batch in by_shape.values()],
            self.model,
        )

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the whole encoder, for `TextEncoder` and for sentence-transformers.

        That is the model, the tokenizer, the pooling and dense modules, the prompts and the
        limits. They replace those of an earlier encoder in the folder once all are complete.
        Weights that were loaded in 16 bits and not changed keep the checkpoint's own digits.
        """
        folder, config = Path(folder).expanduser(), self.model.config
        replaced = Origin(folder, None, SENTENCE_TRANSFORMER)
        settings = self._settings._replace(max_length=self.max_seq_length)
        checkpoint.write(
            folder,
            config,
            unrounded_arrays(self.model, self._origin, replaced),
            files=saving.files_of(config, self._tokenizer.files, settings, self._modules),
            stale=list(saving.stale_files(folder)),
        )

    @property
    def _on_gpu(self) -> bool:
        return self._devices[0].platform == "gpu"

    def _cut_to(self, limit: int) -> None:
        if limit != self._tokenizer.max_length:  # Assigning it builds the tokenizer again.
            self._tokenizer.max_length = limit

    def _embedder(self, prompt: str) -> Callable[..., jax.Array]:
        skipped = 0 if self._pooler.includes_prompt else self._tokenizer.prompt_length(prompt)
        return functools.partial(
            runner.embed, max_length=self.max_seq_length, prompt_length=skipped
        )

    def _tokenize(self, texts: list[Text], pairs: bool) -> Tokens:
        config = self.model.config
        tokens = self._tokenizer(texts, with_types=pairs and config.type_vocab_size > 1)
        if (highest := tokens.input_ids.max(initial=0)) >= config.vocab_size:
            raise ValueError(
                f"TextEncoder: the tokenizer gave the id {highest}, but the model's vocab_size is "
                f"{config.vocab_size}."
            )
        return tokens

    def _batches(self, texts: Any, prompt: str, pairs: bool) -> Iterator[tuple[Tokens, int]]:
        tokenize = functools.partial(self._tokenize, pairs=pairs)
        capacities = batching.capacities(self._on_gpu, limit := self.max_seq_length)
        for tokens in pipeline.map_ahead(tokenize, chunks(texts, prompt, pairs), _CHUNKS_AHEAD):
            if self.max_seq_length != limit:
                raise RuntimeError("TextEncoder: max_seq_length changed while texts were encoded.")
            yield from batching.batches(tokens, capacities)

    def _run(
        self,
        program: Callable[..., jax.Array],
        batches: Iterator[tuple[Tokens, int]],
        texts: Any,
        show_progress_bar: bool,
    ) -> Iterator[np.ndarray]:
        with import_extra("tqdm").tqdm(
            total=operator.length_hint(texts) or None,
            unit="text",
            delay=_SECONDS_BEFORE_PROGRESS_BAR,
            disable=not show_progress_bar or isinstance(texts, str),
        ) as progress:
            for rows in self._runner.run(program, batches):
                progress.update(len(rows))
                yield rows


def _gather(parts: Iterator[np.ndarray], texts: Any, width: int) -> np.ndarray:
    rows = np.concatenate([np.empty((0, width), np.float32), *parts])
    return rows[0] if isinstance(texts, str) else rows
