"""Times `TextEncoder` from strings to NumPy on one device, beside sentence-transformers.

The texts are the sentences of Python's own documentation, so nothing is downloaded for a model in a
folder. Each figure is a median, in microseconds.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

import jax_fused_bert as fb
from jax_fused_bert import _extension
from jax_fused_bert.text import batching, chunks, programs

_THREADS, _PAIRS = 32, 100
_SENTENCES_PER_PASSAGE = 5
_QUERY = "How does Python look up an attribute of a class?"
_PEER_BATCH_SIZES = 32, 512
_PEER_TEXTS = 20_000


def _sentences(count: int) -> list[str]:
    """They have 36 tokens on average. A number at the end makes each one differ from the rest."""
    prose = re.sub(r"\s+", " ", " ".join(topics.values()))
    sentences = itertools.cycle(x for x in re.split(r"(?<=[.:]) ", prose) if len(x) > 20)
    return [f"{next(sentences)} {number}" for number in range(count)]


def _microseconds(run: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    """The median of a call for each input, after one that is not timed."""
    run(inputs[0])
    seconds = []
    for x in inputs:
        start = time.perf_counter()
        run(x)
        seconds.append(time.perf_counter() - start)
    return 1e6 * float(np.median(seconds))


def _report(label: str, microseconds: float, unit: str) -> None:
    print(f"{label:<52}{microseconds:10.2f} us a {unit:<5}{1e6 / microseconds:10.0f} a second")


def _per_text(label: str, run: Callable[[Any], object], texts: list[Any], repeats: int) -> None:
    _report(label, _microseconds(run, [texts] * repeats) / len(texts), "text")


def _from_threads(encode: Callable[[str], object], texts: list[str]) -> None:
    with futures.ThreadPoolExecutor(_THREADS) as pool:
        shares = (texts[index::_THREADS] for index in range(_THREADS))
        list(pool.map(lambda share: [encode(text) for text in share], shares))


def _reranker(options: argparse.Namespace, like: fb.TextEncoder) -> fb.TextEncoder:
    reranker = fb.TextEncoder(options.reranker or options.model, devices=jax.devices()[:1])
    if not options.reranker:
        head = {"head": "sequence_classification", "num_labels": 1, "key": jax.random.key(0)}
        reranker.model = fb.Bert.from_pretrained(options.model, like.model.dtype, **head)
    return reranker


def _stages(encoder: fb.TextEncoder, texts: list[str], repeats: int, unit: str) -> None:
    """Times each stage of `encode(texts)` alone. In bulk they overlap, so the sum is more."""
    runner, task = encoder._runner, programs.EMBEDDINGS
    capacities = batching.capacities(jax.default_backend() == "gpu", encoder.max_seq_length)
    chunked = list(chunks.chunks(texts))
    tokens = [runner.tokenize(chunk, pairs=False) for chunk in chunked]
    batches = [batch for x in tokens for batch in batching.batches(x, capacities)]
    on_device = [batch._replace(buffer=jax.device_put(batch.buffer)) for batch in batches]

    def launch(batches: list[batching.Batch]) -> list[jax.Array]:
        return [runner._launch(task, batch, 0) for batch in batches]

    def fetch(results: list[jax.Array]) -> None:
        if len(results) == 1:
            _extension.first_rows(results[0], len(texts))
        else:
            jax.device_get(results)

    stages: dict[str, Callable[[Any], object]] = {
        "checking the texts": lambda _: list(chunks.chunks(texts)),
        "the tokenizer alone": lambda _: list(map(runner.tokenizer._truncate, chunked)),
        "with its ids as arrays": lambda _: [runner.tokenize(x, False) for x in chunked],
        "filling the buffers": lambda _: [list(batching.batches(x, capacities)) for x in tokens],
        "the device": lambda _: jax.block_until_ready(launch(on_device)),
        "the device, with the transfer in": lambda _: jax.block_until_ready(launch(batches)),
        "the device, with both transfers": lambda _: fetch(launch(batches)),
        "all of encode": lambda _: encoder.encode(texts, show_progress_bar=False),
    }
    for label, stage in stages.items():
        _report(f"  {label}", _microseconds(stage, range(repeats)) / len(texts), unit)


def _peer(name: str, encoder: fb.TextEncoder, texts: list[str], calls: int) -> None:
    peer = importlib.import_module("sentence_transformers").SentenceTransformer(name)
    peer = peer.half() if peer.device.type == "cuda" else peer
    for size in _PEER_BATCH_SIZES:
        label = f"sentence-transformers, batches of {size}"
        _per_text(label, lambda x, size=size: peer.encode(x, batch_size=size), texts, repeats=1)
    _report("sentence-transformers, one text", _microseconds(peer.encode, texts[:calls]), "call")
    difference = np.abs(encoder.encode(texts[:calls]) - peer.encode(texts[:calls])).max()
    print(f"largest difference {difference:.1e}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--reranker", help="a reranker (default: the model with a random head)")
    add("--count", type=int, default=100_000, help="of sentences in bulk")
    add("--texts", type=Path, help="a file with a text a line, in place of those")
    add("--calls", type=int, default=200, help="of each small kind, and of each thread")
    add("--repeats", type=int, default=3)
    add("--no-peer", action="store_true", help="leave sentence-transformers out")
    add("--stages", action="store_true", help="show where the time of one query and of bulk goes")
    return parser


def main() -> None:
    options = _parser().parse_args()
    calls, repeats = options.calls, options.repeats
    texts = (
        options.texts.read_text("utf-8").splitlines()
        if options.texts
        else _sentences(options.count)
    )
    step = _SENTENCES_PER_PASSAGE
    passages = [" ".join(texts[first : first + step]) for first in range(0, len(texts), step)]
    encoder = fb.TextEncoder(options.model, devices=jax.devices()[:1])
    means = [encoder.tokenize(x[:4096])["attention_mask"].sum(1).mean() for x in (texts, passages)]
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {encoder.model.dtype}, "
        f"tokenizers {importlib.metadata.version('tokenizers')}; {means[0]:.0f} tokens a sentence, "
        f"{means[1]:.0f} a passage"
    )
    start = time.perf_counter()
    encoder.warm_up()
    print(f"warm_up took {time.perf_counter() - start:.1f} s")

    def encode(texts: Any) -> np.ndarray:
        return encoder.encode(texts, show_progress_bar=False)

    _per_text("text/bulk", encode, texts, repeats)
    _per_text("text/passages", encode, passages, repeats)
    _report("text/one", _microseconds(encode, texts[:calls]), "call")
    many = texts[: calls * _THREADS]
    _per_text(f"text/threads, {_THREADS}", lambda x: _from_threads(encode, x), many, repeats)
    reranker = _reranker(options, encoder)
    for kind, documents in (("sentences", texts), ("passages", passages)):
        firsts = range(0, len(documents), _PAIRS)[:calls]
        pairs = [[(_QUERY, x) for x in documents[first : first + _PAIRS]] for first in firsts]
        _report(f"text/rerank, {_PAIRS} {kind}", _microseconds(reranker.predict, pairs), "call")
    if options.stages:
        print("One query:")
        _stages(encoder, [_QUERY], calls, "call")
        print("Bulk:")
        _stages(encoder, texts, repeats, "text")
    if not options.no_peer and importlib.util.find_spec("sentence_transformers"):
        _peer(options.model, encoder, texts[:_PEER_TEXTS], calls)


if __name__ == "__main__":
    main()
