"""Measures what 8 and 16 bits do to real checkpoints, against our float32 model.

Texts are cut at the model's last position and pooled by their mean. "Top 10" is the share of each
text's ten nearest neighbours, by cosine, that stay among its ten nearest.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import jax_fused_bert as fb
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text import batching
from jax_fused_bert.text.settings import read_settings
from jax_fused_bert.text.tokenizer import Tokenizer, Tokens

_NEIGHBOURS = 10
_COLUMNS = "Mean cosine", "Worst text", "Worst token", f"Top {_NEIGHBOURS}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("texts", type=Path, metavar="TEXTS_FILE", help="one text a line, in UTF-8")
    add("models", nargs="+", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        default="float16",
        help="that of the model that is quantised (default: float16)",
    )
    return parser


def _tokenize(name: str, texts: list[str], positions: int) -> Tokens:
    files = ModelFiles(name)
    return Tokenizer(files, read_settings(files)._replace(max_length=positions), positions)(texts)


@jax.jit
def _encode(model: fb.Bert, batch: Tokens) -> jax.Array:
    return model.packed(*batch, max_seqlen=model.config.max_length).last_hidden_state


def _states(model: fb.Bert, tokens: Tokens) -> np.ndarray:
    """float32 `[tokens, width]`, from batches of one shape."""
    on_gpu = jax.default_backend() == "gpu"
    largest = batching.capacities(on_gpu, model.config.max_length)[-1]
    parts = [
        np.asarray(_encode(model, batching.fields(batch.buffer, largest)[0]))[: batch.tokens]
        for batch in batching.batches(tokens, [largest])
    ]
    return np.concatenate(parts).astype(np.float32)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def _embeddings(states: np.ndarray, tokens: Tokens) -> np.ndarray:
    texts = np.split(states, tokens.cu_seqlens[1:-1])
    return _unit(np.stack([text.mean(0, dtype=np.float64) for text in texts]))


def _neighbours(embeddings: np.ndarray) -> np.ndarray:
    cosines = embeddings @ embeddings.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argsort(-cosines)[:, :_NEIGHBOURS]


def _figures(states: np.ndarray, exact: np.ndarray, tokens: Tokens) -> tuple[float, ...]:
    """One for each of `_COLUMNS`."""
    found, wanted = _embeddings(states, tokens), _embeddings(exact, tokens)
    by_text, by_token = (found * wanted).sum(-1), (_unit(states) * _unit(exact)).sum(-1)
    kept = (_neighbours(found)[:, :, None] == _neighbours(wanted)[:, None, :]).any(-1)
    return by_text.mean(), by_text.min(), by_token.min(), kept.mean()


def _print_row(mode: str, cells: Sequence[str]) -> None:
    print(f"  {mode:<9}", *(f"{cell:>12}" for cell in cells), flush=True)


def _evaluate(name: str, texts: list[str], dtype: str) -> None:
    oracle = fb.Bert.from_pretrained(name, head=None)
    positions = oracle.config.max_length
    tokens = _tokenize(name, texts, positions)
    full = (np.diff(tokens.cu_seqlens) == positions).sum()
    print(f"{name}: {len(texts)} texts, {len(tokens.input_ids)} tokens, {full} of {positions}")
    _print_row("", _COLUMNS)
    with jax.default_matmul_precision("highest"):
        exact = _states(oracle, tokens)
    model = fb.Bert.from_pretrained(name, np.dtype(dtype), head=None)
    for mode in ("int8", "fp8", *[dtype] * (dtype != "float32")):
        try:
            rounded = model if mode == dtype else model.quantize(mode)
        except ValueError as refusal:
            _print_row(mode, [f"refused: {refusal}"])
            continue
        states = _states(rounded, tokens)
        _print_row(mode, [f"{figure:.5f}" for figure in _figures(states, exact, tokens)])


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    texts = [line for line in options.texts.read_text("utf-8").split("\n") if line.strip()]
    if len(texts) <= _NEIGHBOURS:
        parser.error(f"{options.texts} must hold more than {_NEIGHBOURS} texts, got {len(texts)}")
    print(f"device {jax.devices()[0].device_kind}, jax {jax.__version__}, dtype {options.dtype}")
    for name in options.models:
        _evaluate(name, texts, options.dtype)


if __name__ == "__main__":
    main()
