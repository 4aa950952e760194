"""Takes texts through the tokenizer and a program, on devices that take turns at the batches."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fused_bert import _extension, registry
from jax_fused_bert.bert import Bert
from jax_fused_bert.bert.files import import_extra
from jax_fused_bert.text import batching, chunks, pipeline, programs
from jax_fused_bert.text.batching import Batch, Capacity
from jax_fused_bert.text.merging import Merger
from jax_fused_bert.text.pooling import Pooler
from jax_fused_bert.text.programs import Task
from jax_fused_bert.text.tokenizer import Text, Tokenizer, Tokens

# The tokenizer uses all cores and frees the GIL, but reading its results does neither. With several
# chunks under way, the two overlap.
_CHUNKS_AHEAD = 3
# Batches that each device may still be working on while the next chunk is tokenised.
_BATCHES_IN_FLIGHT = 8
# Writing to new memory faults on every page, which on one thread can take as long as a GPU does.
_COPIES_AHEAD = 4
_SECONDS_BEFORE_PROGRESS_BAR = 3
# A call is merged with others if it seems to fit in one batch. English has about this many.
_CHARACTERS_PER_TOKEN = 4


class _Replica(NamedTuple):
    """The flattened `(model, pooler)` on one device, and the programs for it."""

    leaves: list[jax.Array]
    tree: Any
    programs: dict[tuple[Task, Capacity], Callable[..., jax.Array]]


class Runner:
    """One model at one length limit, with a copy on each device that has had work.

    Several threads may use it at once.
    """

    def __init__(
        self, model: Bert, pooler: Pooler, tokenizer: Tokenizer, devices: Sequence[jax.Device]
    ):
        self.model, self.tokenizer, self._pooler, self._devices = model, tokenizer, pooler, devices
        self.max_length = tokenizer.max_length
        self.dimension = pooler.dimension(model.config.hidden_size)
        self.has_types = tokenizer.gives_types and model.config.type_vocab_size > 1
        on_gpu = devices[0].platform == "gpu"
        self._capacities = {
            per_token: batching.capacities(on_gpu, self.max_length, per_token)
            for per_token in (False, True)
        }
        self._replicas: dict[int, _Replica] = {}
        self._merger = Merger(len(devices))

    def tokenize(self, texts: list[Text], pairs: bool) -> Tokens:
        tokens = self.tokenizer(texts, with_types=pairs and self.has_types)
        if self.tokenizer.max_length != self.max_length:
            raise RuntimeError("TextEncoder: max_seq_length changed while texts were encoded.")
        return self.checked(tokens)

    def checked(self, tokens: Tokens) -> Tokens:
        if (highest := tokens.input_ids.max(initial=0)) >= self.model.config.vocab_size:
            raise ValueError(
                f"TextEncoder: the tokenizer gave the id {highest}, but the model's vocab_size is "
                f"{self.model.config.vocab_size}."
            )
        return tokens

    def rows(self, task: Task, texts: Any, prompt: str, width: int, progress: bool) -> np.ndarray:
        """The first `width` results of each text, as float32 `[texts, width]`."""
        chunked = chunks.chunks(texts, prompt, task.pairs)
        first = list(itertools.islice(chunked, 2))
        skipped = self.skipped(prompt)
        if len(first) == 1 and (size := self._share_of_batch(first[0])) <= 1:
            run = functools.partial(self._run_small, task, skipped, width)
            return self._merger((task, skipped, width), first[0], size, run)
        results = self._stream(task, itertools.chain(first, chunked), skipped, texts, progress)
        parts = (result[: batch.texts, :width] for batch, result in results)
        return _gather(parts, operator.length_hint(texts), width)

    def stream(
        self, task: Task, texts: Any, prompt: str, progress: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each batch with its result, which is read-only and has spare rows."""
        chunked = chunks.chunks(texts, prompt, task.pairs)
        return self._stream(task, chunked, self.skipped(prompt), texts, progress)

    def run(self, task: Task, tokens: Iterable[Tokens]) -> Iterator[tuple[Batch, np.ndarray]]:
        """`stream` for what is tokenised already."""
        capacities = self._capacities[task.per_token]
        return self._run(task, (y for x in tokens for y in batching.batches(x, capacities)))

    def skipped(self, prompt: str) -> int:
        """The tokens at the start of each text that pooling leaves out."""
        return 0 if self._pooler.includes_prompt else self.tokenizer.prompt_length(prompt)

    def warm_up(self, task: Task) -> None:
        for device in range(len(self._devices)):
            for capacity in self._capacities[task.per_token]:
                buffer = batching.empty_buffer(capacity, task.pairs and self.has_types)
                np.asarray(self._launch(task, Batch(buffer, capacity, 0, 0), device))

    def kernels_used(self, task: Task, texts: Any, prompt: str) -> dict[str, list[str]]:
        buffers = {
            batch.capacity: batch.buffer
            for chunk in chunks.chunks(texts, prompt, task.pairs)
            for batch in self._batches(task, 0, chunk)
        }
        leaves, tree = jax.tree.flatten((self.model, self._pooler))

        def run_all(*leaves: jax.Array) -> list[jax.Array]:
            return [
                programs.program(task, tree, capacity, self.max_length)(buffer, *leaves)
                for capacity, buffer in buffers.items()
            ]

        return registry.kernels_used(run_all, *leaves)

    def _share_of_batch(self, texts: list[Text]) -> float:
        tokens, count, _ = self._capacities[False][-1]
        if len(texts) > count:
            return len(texts) / count
        return max(len(texts) / count, chunks.characters(texts) / _CHARACTERS_PER_TOKEN / tokens)

    def _run_small(
        self, task: Task, skipped: int, width: int, texts: list[Text], device: int
    ) -> np.ndarray:
        batches = self._batches(task, skipped, texts)
        results = [self._launch(task, batch, device) for batch in batches]
        parts = map(_extension.first_rows, results, (batch.texts for batch in batches))
        return np.concatenate([part[:, :width] for part in parts], dtype=np.float32)

    def _batches(self, task: Task, skipped: int, texts: list[Text]) -> list[Batch]:
        tokens = self.tokenize(texts, task.pairs)
        return list(batching.batches(tokens, self._capacities[task.per_token], skipped))

    def _stream(
        self, task: Task, chunked: Iterator[list[Text]], skipped: int, texts: Any, progress: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        prepare = functools.partial(self._batches, task, skipped)
        batches = itertools.chain.from_iterable(pipeline.map_ahead(prepare, chunked, _CHUNKS_AHEAD))
        with import_extra("tqdm").tqdm(
            total=operator.length_hint(texts) or None,
            unit="text",
            delay=_SECONDS_BEFORE_PROGRESS_BAR,
            disable=not progress or isinstance(texts, str),
        ) as bar:
            for batch, result in self._run(task, batches):
                bar.update(batch.texts)
                yield batch, result

    def _run(self, task: Task, batches: Iterator[Batch]) -> Iterator[tuple[Batch, np.ndarray]]:
        """The devices work while later batches are made."""

        def launch(batch: Batch) -> tuple[Batch, jax.Array]:
            result = self._launch(task, batch, next(self._merger.turns))
            result.copy_to_host_async()
            return batch, result

        lead = _BATCHES_IN_FLIGHT * len(self._devices)
        for batch, result in pipeline.run_ahead(map(launch, batches), lead):
            yield batch, np.asarray(result)

    def _launch(self, task: Task, batch: Batch, device: int) -> jax.Array:
        if jax.sharding.get_abstract_mesh().empty:
            return self._call(task, batch, device)
        # A mesh that the caller has set would claim all of its devices.
        with jax.set_mesh(None):
            return self._call(task, batch, device)

    def _call(self, task: Task, batch: Batch, device: int) -> jax.Array:
        leaves, tree, known = self._replicas.get(device) or self._replicate(device)
        if (program := known.get(key := (task, batch.capacity))) is None:
            program = known[key] = programs.program(task, tree, batch.capacity, self.max_length)
        return program(batch.buffer, *leaves)

    def _replicate(self, index: int) -> _Replica:
        device = self._devices[index]
        model, pooler = jax.device_put((self.model, self._pooler), device)
        if device.platform != "gpu" and model.layers.eight_bits is None:
            # Copying each layer's weights at every call would triple the time of a short text.
            model = dataclasses.replace(model, layers=model.layers.unstack())
        return self._replicas.setdefault(index, _Replica(*jax.tree.flatten((model, pooler)), {}))


def _gather(parts: Iterator[np.ndarray], expected: int, width: int) -> np.ndarray:
    """The parts end to end. Those that were expected are copied once, while the devices work."""
    rows, count = np.empty((expected, width), np.float32), 0
    others: list[np.ndarray] = []

    def copies() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal count
        for part in parts:
            if others or count + len(part) > expected:
                others.append(np.empty(part.shape, np.float32))
                yield others[-1], part
            else:
                count += len(part)
                yield rows[count - len(part) : count], part

    for _ in pipeline.map_ahead(lambda pair: np.copyto(*pair), copies(), _COPIES_AHEAD):
        pass
    return rows if count == expected and not others else np.concatenate([rows[:count], *others])
