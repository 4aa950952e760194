"""Times strings to NumPy embeddings, beside sentence-transformers and the tokenizer alone."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jax_fused_bert as fb

_WORDS = (
    "the of and a to in is was for on that with as it at by from market river children morning "
    "government question different building remember weather unbelievably photosynthesis , . ?"
)
_PEER_BATCH_SIZES = 32, 512


def _random_texts(count: int) -> list[str]:
    """They have about 37 tokens on average, and a few have 200."""
    random, words = np.random.default_rng(0), np.array(_WORDS.split())
    lengths = random.lognormal(3.27, 0.6, count).astype(int)
    return [" ".join(random.choice(words, length)) for length in lengths]


def _time(label: str, run: Callable[[], object], count: int, repeats: int) -> object:
    """The first run compiles and is not timed."""
    result, seconds = run(), []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    print(f"{label:<36} {count / np.median(seconds):10.0f} texts/s", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text", description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=100_000, help="of texts of random words")
    parser.add_argument("--texts", type=Path, help="a file with a text a line, in place of those")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    texts = (
        options.texts.read_text("utf-8").splitlines()
        if options.texts
        else _random_texts(options.count)
    )
    timing = len(texts), options.repeats

    encoder = fb.TextEncoder(options.model, devices=jax.devices()[:1])
    tokens = encoder.tokenize(texts[:4096])["attention_mask"].sum(1).mean()
    print(f"{jax.devices()[0].device_kind}, {encoder.model.dtype}, {tokens:.0f} tokens a text")
    _time("the tokenizer alone", lambda: encoder._tokenizer(texts), *timing)
    ours = _time("ours", lambda: encoder.encode(texts, show_progress_bar=False), *timing)
    if importlib.util.find_spec("sentence_transformers"):
        peer = importlib.import_module("sentence_transformers").SentenceTransformer(options.model)
        peer = peer.half() if peer.device.type == "cuda" else peer
        for size in _PEER_BATCH_SIZES:
            label = f"sentence-transformers, batches of {size}"
            theirs = _time(label, lambda size=size: peer.encode(texts, batch_size=size), *timing)
        print(f"largest difference {np.abs(np.subtract(ours, theirs)).max():.1e}")


if __name__ == "__main__":
    main()
