"""Calls from several threads are merged, and one caller's trouble stays its own."""

import contextlib
import gc
import logging
import threading
import time
import weakref
from concurrent import futures

import jax
import numpy as np
import pytest

from jax_fused_bert.text import chunks, runner
from jax_fused_bert.text.merging import Merger
from support.text_model import (
    PROMPTS,
    SENTENCE_MODEL,
    TEXTS,
    TOKENIZER,
    VOCABULARY,
    assert_embeddings,
    classifier,
    oracle,
    with_head,
)


class Traffic:
    """Keeps a merger's devices busy, so that the calls of a test all meet in one batch."""

    def __init__(self, merger, pool):
        self._merger, self._pool, self._waiting = merger, pool, 0

    def add(self, function, *args, texts=1, **options):
        """Starts a call in a thread, and returns once its texts are in a batch."""
        future = self._pool.submit(function, *args, **options)
        self._waiting += texts
        while not future.done() and self.waiting() < self._waiting:
            time.sleep(0.001)
        return future

    def waiting(self):
        return sum(len(batch.texts) for batch in list(self._merger._open.values()))


@contextlib.contextmanager
def busy(merger):
    with futures.ThreadPoolExecutor(16) as pool, contextlib.ExitStack() as stack:
        for lock in merger._busy:
            stack.enter_context(lock)
        yield Traffic(merger, pool)


@pytest.fixture
def launches(monkeypatch):
    """The number of texts and the device of each batch."""
    seen, launch = [], runner.Runner._launch

    def watched(self, task, batch, device):
        seen.append((batch.texts, device))
        return launch(self, task, batch, device)

    monkeypatch.setattr(runner.Runner, "_launch", watched)
    return seen


def test_waiting_calls_share_a_batch_and_batches_take_turns(load, launches):
    encoder = load({}, devices=jax.devices("cpu")[:2])
    for _ in range(2):
        with busy(encoder._runner._merger) as traffic:
            one = traffic.add(encoder.encode, "a b")
            two = traffic.add(encoder.encode, ["c", "d e"], texts=2, normalize_embeddings=True)
            three = traffic.add(encoder.encode, "f")
        assert_embeddings(one.result(), oracle(["a b"])[0])
        np.testing.assert_allclose(np.linalg.norm(two.result(), axis=1), 1, rtol=1e-6)
        assert_embeddings(three.result(), oracle(["f"])[0])
        assert two.result().base is None
    assert launches == [(4, 0), (4, 1)]


def test_calls_that_differ_each_get_their_own_result(load):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    files = {"config_sentence_transformers.json": PROMPTS, "1_Pooling/config.json": pooling}
    encoder = load(SENTENCE_MODEL | files, classifier(3), devices=jax.devices("cpu")[:1])
    calls = [
        lambda: encoder.encode_query("a"),
        lambda: encoder.encode_document("a"),
        lambda: encoder.encode_query("b", truncate_dim=3),
        lambda: encoder.predict([("a", "b")]),
        lambda: encoder.predict("c"),
    ]
    with busy(encoder._runner._merger) as traffic:
        results = [traffic.add(call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        assert_embeddings(result.result(), call())


@pytest.mark.parametrize("place", [0, 1])
def test_a_bad_text_fails_only_its_caller(load, place):
    words = VOCABULARY | {f"w{i}": i for i in range(len(VOCABULARY), 51)}
    files = {"tokenizer.json": TOKENIZER | {"model": TOKENIZER["model"] | {"vocab": words}}}
    encoder, texts = load(files, devices=jax.devices("cpu")[:1]), ["a", "b"]
    with busy(encoder._runner._merger) as traffic:
        results = [traffic.add(encoder.encode, x) for x in [*texts[:place], "w50", *texts[place:]]]
        broken = traffic.add(encoder.encode, "\ud83d")
    with pytest.raises(ValueError, match="gave the id 50"):
        results.pop(place).result()
    with pytest.raises(ValueError, match=r"texts\[0\] is not valid Unicode"):
        broken.result()
    assert_embeddings(np.array([x.result() for x in results]), oracle(texts))


def double(texts, _):
    return 2 * np.array(texts)


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_others_go_on_when_the_caller_that_runs_a_batch_is_interrupted():
    merger = Merger(1)
    with busy(merger) as traffic:
        first = traffic.add(merger, "key", [1], 0.1, interrupt)
        others = [traffic.add(merger, "key", [x], 0.1, double) for x in (2, 3)]
    assert isinstance(first.exception(), KeyboardInterrupt)
    assert [x.result().tolist() for x in others] == [[4], [6]]
    assert not merger._open and not merger._busy[0].locked()


def test_a_batch_that_its_opener_left_while_waiting_is_not_waited_for():
    class Interrupting:
        __enter__ = __exit__ = interrupt

    merger = Merger(1)
    lock, merger._busy[0] = merger._busy[0], Interrupting()
    with futures.ThreadPoolExecutor(1) as pool:
        left = pool.submit(merger, "key", [1], 0.1, double)
        assert isinstance(left.exception(), KeyboardInterrupt)
        merger._busy[0] = lock
        assert pool.submit(merger, "key", [2], 0.1, double).result().tolist() == [4]
    assert not merger._open


def test_the_main_thread_s_own_error_is_never_retried():
    def alarm(*_):
        calls.append(1)
        raise TimeoutError

    calls = []
    with pytest.raises(TimeoutError):
        Merger(1)("key", [1], 0.1, alarm)
    assert calls == [1]


def test_a_full_batch_takes_no_more():
    def run(texts, device):
        seen.append(list(texts))
        return double(texts, device)

    merger, seen = Merger(1), []
    with busy(merger) as traffic:
        traffic.add(merger, "key", [1], 0.5, run)
        traffic.add(merger, "key", [2], 0.5, run)
        last = traffic.add(merger, "key", [3, 4, 5], 0.5, run)
    assert sorted(seen) == [[1, 2], [3, 4, 5]]
    assert last.result().tolist() == [6, 8, 10]


def test_many_threads_and_nothing_that_outlives_the_encoder(load, monkeypatch):
    monkeypatch.setattr(chunks, "_TEXTS_PER_CHUNK", 2)
    encoder, expected = load({}, devices=jax.devices("cpu")[:1]), oracle(TEXTS)
    encoder.encode(TEXTS)  # tqdm starts a thread that the whole process shares.
    threads, order = set(threading.enumerate()), np.arange(300) % len(TEXTS)
    with futures.ThreadPoolExecutor(32) as pool:
        bulk = pool.submit(encoder.encode, TEXTS * 4)
        rows = np.array(list(pool.map(encoder.encode, [TEXTS[i] for i in order])))
    assert_embeddings(rows, expected[order])
    assert_embeddings(bulk.result(), np.tile(expected, (4, 1)))
    assert set(threading.enumerate()) <= threads
    alive = weakref.ref(encoder._runner)
    del encoder
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("head", ["sequence_classification", "question_answering"])
def test_nothing_compiles_after_warm_up(load, caplog, monkeypatch, head):
    monkeypatch.setattr(runner.batching, "_REFERENCE_SHAPES", ((32, 2), (96, 4)))
    monkeypatch.setattr(runner.batching, "_REFERENCE_TOKEN_SHAPES", ((96, 4),))
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    files = SENTENCE_MODEL | {"1_Pooling/config.json": pooling}
    encoder = load(files, with_head(head, ["x", "y"]), devices=jax.devices("cpu")[:2])
    encoder.warm_up()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for texts in ["a", "a", TEXTS, TEXTS * 9]:
            encoder.encode(texts, prompt="b c ", truncate_dim=3)
            encoder.encode(texts, output_value="token_embeddings")
            encoder.answer("a", texts) if head == "question_answering" else encoder.predict(texts)
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records
