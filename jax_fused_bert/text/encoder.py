"""Embeddings and logits of texts, as sentence-transformers computes them."""

import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused_bert import registry
from jax_fused_bert.bert import Bert, config_file
from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.encoder import unstack
from jax_fused_bert.quantization import Quantized
from jax_fused_bert.text import batching, pipeline
from jax_fused_bert.text.chunks import chunks
from jax_fused_bert.text.pooling import Pooler
from jax_fused_bert.text.settings import read_pooler, read_settings
from jax_fused_bert.text.tokenizer import Text, Tokenizer, Tokens

# Batches that each device may still be working on while the next chunk is tokenised.
_BATCHES_IN_FLIGHT = 8
# The tokenizer uses all cores and frees the GIL, but reading its results does neither. With several
# chunks under way, the two overlap.
_CHUNKS_AHEAD = 3
_SECONDS_BEFORE_PROGRESS_BAR = 3
_CLASSIFIER = "sequence_classification"


class TextEncoder:
    """Embeds texts with a checkpoint, or scores them if it is a classifier or a reranker.

    Args:
      name_or_folder: A folder, or else the name of a model on the Hugging Face Hub.
      dtype: What the model computes in; by default float16 on a GPU and float32 elsewhere.
      quantize: "int8" or "fp8" to run the layers in 8 bits, as `Bert.quantize` does.
      revision: A branch, tag or commit on the Hub.
      tokenizer: Another folder or name to take the tokenizer from.
      devices: Those that take turns at the batches; all local ones by default.

    Attributes:
      model: The `Bert` that it runs. You may replace it, as after fine-tuning.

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
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        devices: Sequence[jax.Device] | None = None,
    ):
        checks.choice("TextEncoder", "quantize", quantize, [None, "int8", "fp8"])
        self._devices = list(jax.local_devices() if devices is None else devices)
        if not self._devices:
            raise ValueError("TextEncoder: devices must not be empty.")
        on_gpu = self._devices[0].platform == "gpu"
        if dtype is None:
            dtype = jnp.float16 if on_gpu else jnp.float32
        files = ModelFiles(name_or_folder, revision)
        fields = files.json(config_file.NAME)
        self._settings = read_settings(files)
        classifies = (
            not self._settings.modules and config_file.head(files.name, fields) == _CLASSIFIER
        )
        with jax.default_device(self._devices[0]):
            self.model = Bert.from_pretrained(
                name_or_folder, dtype, revision=revision, head=_CLASSIFIER if classifies else None
            )
            if quantize is not None:
                self.model = self.model.quantize(quantize)
            self._pooler = read_pooler(files, self._settings, self.model.config.hidden_size)
        files = files if tokenizer is None else ModelFiles(tokenizer)
        self._tokenizer = Tokenizer(files, self._settings, self.model.config.max_length)
        self._capacities = batching.capacities(on_gpu, self.max_seq_length)
        self._replicas: dict[jax.Device, tuple[Bert, Any]] = {}

    @property
    def max_seq_length(self) -> int:
        """The tokens that a text is cut to, special ones included."""
        return self._tokenizer.max_length

    @property
    def dimension(self) -> int:
        """The length of an embedding."""
        whole = self._pooler.dimension(self.model.config.hidden_size)
        return min(self._settings.truncate_dim or whole, whole)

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
        prompt = self._prompt(prompt, prompt_name)
        batches = self._batches(texts, prompt, pairs=False)
        for rows in self._run(self._embedder(prompt), batches, texts, show_progress_bar):
            rows = rows[:, : self.dimension]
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
        if (head := self.model.config.head) != _CLASSIFIER:
            raise ValueError(
                f"TextEncoder: predict needs a model with a {_CLASSIFIER} head, got {head}. Use "
                "encode for embeddings, and Bert for other heads."
            )
        batches = self._batches(texts, self._prompt(prompt, prompt_name), pairs=True)
        classify = functools.partial(_classify, max_length=self.max_seq_length)
        labels = self.model.config.num_labels
        logits = _gather(self._run(classify, batches, texts, show_progress_bar), texts, labels)
        return logits[..., 0] if labels == 1 else logits

    def tokenize(self, texts: str | Iterable[Text]) -> dict[str, np.ndarray]:
        """Texts or pairs as a batch for `model(**batch)`, padded on the right to the longest."""
        tokens = self._tokenize(list(itertools.chain(*chunks(texts, pairs=True))), pairs=True)
        return batching.padded(tokens, self.model.config.pad_token_id)

    def kernels_used(self, texts: str | Iterable[str]) -> dict[str, list[str]]:
        """What `fb.kernels_used` says of the programs that `encode(texts)` runs."""
        prompt = self._prompt(None, None)
        by_shape = {x.input_ids.shape: x for x, _ in self._batches(texts, prompt, pairs=False)}
        embed = self._embedder(prompt)
        return registry.kernels_used(
            lambda model: [embed(model, self._pooler, batch) for batch in by_shape.values()],
            self.model,
        )

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise TypeError("TextEncoder: pass either a string as prompt, or prompt_name.")
            return prompt
        if (name := self._settings.default_prompt_name if name is None else name) is None:
            return ""
        prompts = self._settings.prompts or {}
        checks.choice("TextEncoder", "prompt_name", name, prompts)
        return prompts[name] or ""

    def _embedder(self, prompt: str) -> Callable[..., jax.Array]:
        skipped = 0 if self._pooler.includes_prompt else self._tokenizer.prompt_length(prompt)
        return functools.partial(_embed, max_length=self.max_seq_length, prompt_length=skipped)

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
        for tokens in pipeline.map_ahead(tokenize, chunks(texts, prompt, pairs), _CHUNKS_AHEAD):
            yield from batching.batches(tokens, self._capacities)

    def _replica(self, device: jax.Device) -> tuple[Bert, Pooler]:
        """The arrays on a device, to which they are copied when it first gets work."""
        if device not in self._replicas or self._replicas[device][0] is not self.model:
            model, pooler = jax.device_put((self.model, self._pooler), device)
            if device.platform != "gpu" and not isinstance(model.layers.qkv_weight, Quantized):
                # Copying each layer's weights at every call would triple the time of a short text.
                model = dataclasses.replace(model, layers=unstack(model.layers))
            self._replicas[device] = self.model, (model, pooler)
        return self._replicas[device][1]

    def _run(
        self,
        program: Callable[..., jax.Array],
        batches: Iterator[tuple[Tokens, int]],
        texts: Any,
        show_progress_bar: bool,
    ) -> Iterator[np.ndarray]:
        """Each batch's rows in order. The devices work while later batches are made."""

        def launch() -> Iterator[tuple[jax.Array, int]]:
            for device, (batch, count) in zip(itertools.cycle(self._devices), batches):
                # A mesh that the caller has set would claim all of its devices.
                with jax.set_mesh(None):
                    result = program(*self._replica(device), batch)
                result.copy_to_host_async()
                yield result, count

        lead = _BATCHES_IN_FLIGHT * len(self._devices)
        with import_extra("tqdm").tqdm(
            total=operator.length_hint(texts) or None,
            unit="text",
            delay=_SECONDS_BEFORE_PROGRESS_BAR,
            disable=not show_progress_bar or isinstance(texts, str),
        ) as progress:
            for result, count in pipeline.run_ahead(launch(), lead):
                # The copy lets go of the batch's unused rows.
                rows = np.asarray(result)[:count].astype(np.float32)
                progress.update(count)
                yield rows


@functools.partial(jax.jit, static_argnames=("max_length", "prompt_length"))
def _embed(
    model: Bert, pooler: Pooler, batch: Tokens, max_length: int, prompt_length: int
) -> jax.Array:
    encoder = dataclasses.replace(
        model, head=None, config=dataclasses.replace(model.config, head=None)
    )
    states = encoder.packed(*batch, max_seqlen=max_length).last_hidden_state
    return pooler(states, jnp.asarray(batch.cu_seqlens), prompt_length)


@functools.partial(jax.jit, static_argnames="max_length")
def _classify(model: Bert, _: Pooler, batch: Tokens, max_length: int) -> jax.Array | None:
    return model.packed(*batch, max_seqlen=max_length).logits


def _gather(parts: Iterator[np.ndarray], texts: Any, width: int) -> np.ndarray:
    rows = np.concatenate([np.empty((0, width), np.float32), *parts])
    return rows[0] if isinstance(texts, str) else rows
