"""Embeddings and logits of texts, as sentence-transformers computes them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fused_bert.bert import Bert, checkpoint
from jax_fused_bert.ops import checks
from jax_fused_bert.text import answers, batching, programs, saving, scores, vectors, windows
from jax_fused_bert.text import entities as named_entities
from jax_fused_bert.text.chunks import each, each_pair
from jax_fused_bert.text.modules import read_modules
from jax_fused_bert.text.origin import CLASSIFIER, Origin, find_files, unrounded_arrays
from jax_fused_bert.text.runner import Runner
from jax_fused_bert.text.settings import (
    CROSS_ENCODER,
    SENTENCE_TRANSFORMER,
    optional_size,
    read_settings,
)
from jax_fused_bert.text.tokenizer import Text, Tokenizer

_OUTPUT_VALUES = "sentence_embedding", "token_embeddings"
_QUESTIONS, _TAGGER = "question_answering", "token_classification"
# Each head that a method reads, and what computes its logits.
_HEAD_TASKS = {
    CLASSIFIER: programs.SEQUENCE_LOGITS,
    _QUESTIONS: programs.TOKEN_LOGITS,
    _TAGGER: programs.TOKEN_LOGITS,
}
# Arguments of sentence-transformers that choose only how it does the work.
_IGNORED = {"batch_size", "chunk_size", "convert_to_numpy", "device", "pool"}


class TextEncoder:
    """Embeds texts with a checkpoint, or reads them with its head. Threads may share one.

    Args:
      name_or_folder: A folder, or else the name of a model on the Hugging Face Hub. Those of
        sentence-transformers and cross-encoder need no owner.
      dtype: What the model computes in; by default float16 on a GPU and float32 elsewhere.
      param_dtype: What its parameters are stored in; `dtype` by default. Train in float32.
      quantize: "int8" or "fp8" to run the layers in 8 bits, as `Bert.quantize` does.
      revision: A branch, tag or commit on the Hub.
      tokenizer: Another folder or name to take the tokenizer from. Its pooling, prompts and
        limits come with it, if the model's folder has none.
      devices: Those that take turns at the batches; all local ones by default.
      max_seq_length: The tokens that a text is cut to, in place of the checkpoint's limit.
      truncate_dim: The length that an embedding is cut to, in place of the checkpoint's.
      ignore_chat_template: Whether to read texts as they are where sentence-transformers would put
        them into the tokenizer's chat template. Otherwise that is a ValueError.

    Example:
      >>> encoder = fb.TextEncoder("all-MiniLM-L6-v2")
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
        "_why_headless",
    )

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        param_dtype: DTypeLike | None = None,
        quantize: str | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        devices: Sequence[jax.Device] | None = None,
        max_seq_length: int | None = None,
        truncate_dim: int | None = None,
        ignore_chat_template: bool = False,
    ):
        checks.choice("TextEncoder", "quantize", quantize, [None, "int8", "fp8"])
        self._devices = list(jax.local_devices() if devices is None else devices)
        if not self._devices:
            raise ValueError("TextEncoder: devices must not be empty.")
        if dtype is None:
            dtype = jnp.float16 if self._devices[0].platform == "gpu" else jnp.float32
        files = settings_files = find_files(name_or_folder, revision)
        tokenizer_files = files if tokenizer is None else find_files(tokenizer)
        self._settings = read_settings(files)
        self._origin = Origin.of(files, revision, self._settings.kind)
        if self._settings.kind is None and tokenizer is not None:
            settings_files, self._settings = tokenizer_files, read_settings(tokenizer_files)
        with jax.default_device(self._devices[0]):
            model, self._why_headless = self._origin.load(dtype, param_dtype)
            if quantize is not None:
                model = model.quantize(quantize)
            width = model.config.hidden_size
            self._pooler, self._modules = read_modules(settings_files, self._settings, width, files)
        positions = self._settings.positions(model.config)
        self._tokenizer = Tokenizer(tokenizer_files, self._settings, positions)
        if self._tokenizer.has_chat_template and not ignore_chat_template:
            self._settings = self._settings._replace(has_chat_template=True)
            # Not left to the first call, since a save would turn the template off for good.
            self._settings.check_chat_template(self._settings.kind or SENTENCE_TRANSFORMER)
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
        self._check_model(model)
        self._use(model, min(self._limit, self._settings.positions(model.config)))

    @property
    def max_seq_length(self) -> int:
        """The tokens that a text is cut to, special ones included: at most the model's positions.

        Assigning None restores the checkpoint's limit.
        """
        return self._tokenizer.max_length

    @max_seq_length.setter
    def max_seq_length(self, value: int | None) -> None:
        limit = optional_size("TextEncoder", "max_seq_length", value)
        positions = self._settings.positions(self.model.config)
        if limit is not None and limit > positions:
            raise ValueError(
                f"TextEncoder: max_seq_length must be at most the model's {positions} positions, "
                f"got {limit}."
            )
        self._use(self.model, limit or min(self._stated_limit, positions))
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
        return self._dimension(None)

    @property
    def similarity_fn_name(self) -> str:
        """What `similarity` computes: "cosine", "dot", "euclidean" or "manhattan"."""
        # sentence-transformers reads any other name in a checkpoint as the default too.
        name = str(self._settings.model_config.get("similarity_fn_name"))
        return name if name in vectors.SIMILARITIES else "cosine"

    @similarity_fn_name.setter
    def similarity_fn_name(self, name: str) -> None:
        checks.choice("TextEncoder", "similarity_fn_name", name, vectors.SIMILARITIES)
        fields = {**self._settings.model_config, "similarity_fn_name": name}
        self._settings = self._settings._replace(model_config=fields)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        show_progress_bar: bool = True,
        truncate_dim: int | None = None,
        output_value: str = "sentence_embedding",
        precision: str = "float32",
        convert_to_tensor: bool = False,
        **ignored: Any,
    ) -> Any:
        """Embeds each text.

        Args:
          texts: Any iterable of strings, or one string.
          prompt: What to put before each text; the checkpoint's default prompt if None.
          prompt_name: In place of `prompt`, the name of one of the checkpoint's.
          normalize_embeddings: Whether to scale to length 1, even if the checkpoint does not.
          show_progress_bar: Whether work that takes more than a few seconds shows its progress.
          truncate_dim: The length to cut embeddings to, in place of the encoder's.
          output_value: "token_embeddings" gives a list with each text's states, as float32
            `[tokens, hidden_size]`. They are neither cut nor scaled.
          precision: "binary" or "ubinary" packs the signs into bytes. "int8" or "uint8" spreads
            the range that each component has among these texts over 256 levels.
          convert_to_tensor: Whether to give a JAX array.
          **ignored: `batch_size`, `chunk_size`, `convert_to_numpy`, `device` and `pool`.

        Returns:
          float32 `[texts, dimension]` in the order given, or `[dimension]` for one string.
        """
        _ignore("encode", ignored)
        checks.choice("TextEncoder", "output_value", output_value, _OUTPUT_VALUES)
        checks.choice("TextEncoder", "precision", precision, vectors.PRECISIONS)
        prompt = self._settings.prompt(prompt, prompt_name, SENTENCE_TRANSFORMER)
        if output_value == "token_embeddings":
            if precision != "float32":
                raise ValueError(f"TextEncoder: token embeddings are float32, not {precision}.")
            results = self._runner.stream(programs.STATES, texts, prompt, show_progress_bar)
            states = [x for result in results for x in batching.by_text(*result)]
            return self._returned(states, texts, convert_to_tensor)
        width = self._dimension(truncate_dim)
        rows = self._runner.rows(programs.EMBEDDINGS, texts, prompt, width, show_progress_bar)
        if normalize_embeddings:
            vectors.unit(rows, out=rows)
        rows = vectors.with_precision(rows, precision)
        return self._returned(rows, texts, convert_to_tensor)

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> Any:
        """`encode`, by default with the checkpoint's prompt "query"."""
        return self.encode(texts, **_with_prompt("query", options))

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> Any:
        """`encode`, by default with the checkpoint's prompt "document"."""
        return self.encode(texts, **_with_prompt("document", options))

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
        results = self._runner.stream(programs.EMBEDDINGS, texts, prompt, show_progress_bar)
        width = self.dimension
        for batch, result in results:
            rows = result[: batch.texts, :width]
            # The copy lets go of the batch's spare rows.
            yield vectors.unit(rows) if normalize_embeddings else rows.copy()

    def similarity(self, a: Any, b: Any) -> np.ndarray:
        """Each embedding of `a` against each of `b`, as float32 `[len(a), len(b)]`.

        One vector counts as one row. Distances are negated, so that more is always closer.
        """
        return vectors.similarity(self.similarity_fn_name, a, b)

    def similarity_pairwise(self, a: Any, b: Any) -> np.ndarray:
        """The diagonal of `similarity`."""
        return vectors.similarity_pairwise(self.similarity_fn_name, a, b)

    def predict(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        show_progress_bar: bool = True,
        activation_fn: scores.Activation | None = None,
        apply_softmax: bool = False,
        convert_to_tensor: bool = False,
        **ignored: Any,
    ) -> Any:
        """The logits of a classifier or a reranker, by default with no sigmoid or softmax.

        Args:
          texts: Any iterable of strings or of pairs such as `(query, passage)`, or one string.
          prompt: As in `encode`, as are the other arguments. It goes before a pair's first text.
          activation_fn: A function to apply to the NumPy logits, `[texts, labels]`.
          apply_softmax: Whether to give probabilities, if there are several labels.

        Returns:
          float32 `[texts, labels]`. It has no first axis for one string, and no last for one label.
        """
        _ignore("predict", ignored)
        task, labels = self._task("predict", CLASSIFIER), self.model.config.num_labels
        prompt = self._settings.prompt(prompt, prompt_name, CROSS_ENCODER)
        rows = self._runner.rows(task, texts, prompt, labels, show_progress_bar)
        if activation_fn is not None:
            rows = np.asarray(activation_fn(rows))
        if labels == 1:
            rows = rows[:, 0]
        elif apply_softmax:
            rows = scores.softmax(rows)
        return self._returned(rows, texts, convert_to_tensor)

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        activation_fn: scores.Activation | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Orders documents by a reranker's score, the best first.

        Args:
          query: One string.
          documents: Any iterable of strings.
          top_k: How many to keep; all by default.
          return_documents: Whether each result has its "text".
          activation_fn: In place of the checkpoint's activation, which is a sigmoid unless it
            names another.
          **options: Those of `predict`.

        Returns:
          `{"corpus_id", "score"}` for each, where the id is its index in `documents`.
        """
        self._task("rank", CLASSIFIER)
        if (labels := self.model.config.num_labels) != 1:
            raise ValueError(f"TextEncoder: rank needs one label, got {labels}. Use predict.")
        if not isinstance(query, str) or isinstance(documents, str):
            raise TypeError("TextEncoder: rank takes one string and an iterable of strings.")
        top_k = None if top_k is None else checks.count("TextEncoder", "top_k", top_k)
        activation = activation_fn or scores.activation_of(self._settings, self.model.config)
        texts = list(each(documents))
        found = self.predict([(query, x) for x in texts], activation_fn=activation, **options)
        return scores.ranking(np.asarray(found), top_k, texts if return_documents else None)

    def answer(
        self,
        question: str | Iterable[str],
        context: str | Iterable[str],
        *,
        max_answer_len: int = 30,
        handle_impossible_answer: bool = False,
        window: int | None = None,
        overlap: int | None = None,
    ) -> Any:
        """Finds the answer to a question in a context of any length.

        Args:
          question: One string, or an iterable of them.
          context: Likewise. One string serves all the questions, and one question all contexts.
          max_answer_len: The most tokens in an answer.
          handle_impossible_answer: Whether the answer may be empty, for a model that was trained
            to say so.
          window: The tokens that the model reads at once, the question's included: by default 384,
            and at most `max_seq_length`.
          overlap: The tokens that neighbouring windows share: by default 128, or half a window's.

        Returns:
          `{"answer", "start", "end", "score"}`, where the answer is `context[start:end]`. A list of
          those, unless both arguments are strings.
        """
        self._task("answer", _QUESTIONS)
        longest = optional_size("TextEncoder", "max_answer_len", max_answer_len) or 1
        read = self._windows(each_pair(question, context), window, overlap, answers.WINDOW)
        found = [answers.best(*x, longest, handle_impossible_answer) for x in read]
        return found[0] if isinstance(question, str) and isinstance(context, str) else found

    def entities(
        self,
        texts: str | Iterable[str],
        *,
        aggregation_strategy: str = "first",
        window: int | None = None,
        overlap: int | None = None,
    ) -> list[Any]:
        """Finds the named entities in a text of any length.

        Args:
          texts: One string, or an iterable of them.
          aggregation_strategy: What labels a word: its "first" token, its most confident ("max") or
            their "average". With "simple" each token has its own label.
          window: As in `answer`, as is `overlap`, but `max_seq_length` by default.

        Returns:
          `{"entity_group", "word", "start", "end", "score"}` for each, where the word is
          `text[start:end]`. A list of such lists, unless `texts` is one string.
        """
        self._task("entities", _TAGGER)
        strategy, config = aggregation_strategy, self.model.config
        checks.choice("TextEncoder", "aggregation_strategy", strategy, named_entities.STRATEGIES)
        labels = config.id2label or [f"LABEL_{index}" for index in range(config.num_labels)]
        read = self._windows(each(texts), window, overlap, self.max_seq_length)
        found = [named_entities.grouped(*x, labels, strategy) for x in read]
        return found[0] if isinstance(texts, str) else found

    def tokenize(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        packed: bool = False,
        length: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Texts or pairs as a batch for `embed` and for `model(**batch)`, padded on the right.

        Args:
          texts: Any iterable of strings or of pairs, or one string.
          prompt: As in `encode`, as is `prompt_name`, but there is none by default. If pooling
            leaves it out, the batch also has a "prompt_length", which only `embed` takes.
          packed: Whether to lay the texts end to end instead, for `model.packed(**batch)`.
          length: The size of the axis of the tokens, so that batches share a compilation. By
            default it is the least that holds them.
        """
        runner, length = self._runner, optional_size("TextEncoder", "length", length)
        prompt = self._settings.prompt(prompt, prompt_name, kind=None)
        tokens = runner.tokenize(list(each(texts, prompt, pairs=True)), pairs=True)
        if packed:
            batch = batching.packed(tokens, length)
        else:
            batch = batching.padded(tokens, self.model.config.pad_token_id, length)
        if skipped := runner.skipped(prompt):
            batch[programs.PROMPT_LENGTH] = np.full(len(tokens.cu_seqlens) - 1, skipped, np.int32)
        return batch

    def embed(
        self,
        model: Bert,
        batch: Mapping[str, Any],
        *,
        dropout_key: jax.Array | None = None,
        remat: bool = False,
    ) -> jax.Array:
        """What `encode` computes, as a pure function for `jit` and `grad`.

        Args:
          model: The `Bert` to run before this encoder's pooling, dense modules and norm.
          batch: The arguments of its padded call or of its packed one, as `tokenize` gives them.
          dropout_key: As in those calls, as is `remat`.

        Returns:
          float32 `[texts, dimension]`.

        Example:
          >>> jax.grad(lambda model: encoder.embed(model, batch).sum())(encoder.model)
        """
        self._check_model(model)
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"TextEncoder: embed takes a batch from tokenize, got {type(batch).__name__}."
            )
        rows = programs.embed(model, self._pooler, batch, dropout_key=dropout_key, remat=remat)
        return rows[..., : self.truncate_dim]

    def warm_up(self) -> None:
        """Compiles and runs, on every device, each program that a later call can need.

        Call it again after assigning `max_seq_length`, or a `model` of another shape or dtype.
        """
        own = _HEAD_TASKS.get(self.model.config.head or "")
        for task in filter(None, (programs.EMBEDDINGS, programs.STATES, own)):
            self._runner.warm_up(task)

    def kernels_used(self, texts: str | Iterable[str]) -> dict[str, list[str]]:
        """What `fb.kernels_used` says of the programs that `encode(texts)` runs."""
        prompt = self._settings.prompt(None, None, SENTENCE_TRANSFORMER)
        return self._runner.kernels_used(programs.EMBEDDINGS, texts, prompt)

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

    def _check_model(self, model: Bert) -> None:
        if not isinstance(model, Bert):
            raise TypeError(f"TextEncoder: model must be a Bert, got {type(model).__name__}.")
        if self._pooler.width not in (None, model.config.hidden_size):
            raise ValueError(
                f"TextEncoder: its Dense module needs a model with a hidden_size of "
                f"{self._pooler.width}, got {model.config.hidden_size}."
            )

    def _use(self, model: Bert, limit: int) -> None:
        if limit != self._tokenizer.max_length:  # Assigning it builds the tokenizer again.
            self._tokenizer.max_length = limit
        self._runner = Runner(model, self._pooler, self._tokenizer, self._devices)

    def _dimension(self, truncate_dim: int | None) -> int:
        length = optional_size("TextEncoder", "truncate_dim", truncate_dim) or self.truncate_dim
        return min(length or self._runner.dimension, self._runner.dimension)

    def _task(self, method: str, head: str) -> programs.Task:
        if (own := self.model.config.head) != head:
            cause = self._why_headless and f" The checkpoint's did not load. {self._why_headless}"
            raise ValueError(
                f"TextEncoder: {method} needs a model with a {head} head, got {own}.{cause}"
            )
        return _HEAD_TASKS[head]

    def _windows(
        self, texts: Iterable[Text], window: int | None, overlap: int | None, default: int
    ) -> Iterator[tuple[windows.Document, list[windows.Window]]]:
        limit = self.max_seq_length
        length = optional_size("TextEncoder", "window", window) or min(default, limit)
        if length > limit:
            raise ValueError(
                f"TextEncoder: window must be at most max_seq_length, {limit}, got {length}."
            )
        overlap = None if overlap is None else checks.count("TextEncoder", "overlap", overlap)
        return windows.read(self._runner, texts, length, overlap)

    def _returned(self, rows: Any, texts: Any, on_device: bool) -> Any:
        result = rows[0] if isinstance(texts, str) else rows
        return jax.device_put(result, self._devices[0]) if on_device else result


def _ignore(method: str, arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in _IGNORED:
            raise TypeError(f"TextEncoder.{method}() got an unexpected keyword argument {name!r}")


def _with_prompt(name: str, options: dict[str, Any]) -> dict[str, Any]:
    is_given = options.get("prompt") is not None or options.get("prompt_name") is not None
    return options if is_given else options | {"prompt_name": name}
