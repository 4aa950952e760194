"""Fine-tunes a sentence encoder with in-batch negatives, and saves it.

The task needs no download: to find a function's name in Python's library from its docstring. The
saved folder opens in `TextEncoder` and in sentence-transformers.
"""

import argparse
import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import jax_fused_bert as fb

MODULES = ["os", "math", "operator", "shutil", "inspect", "statistics", "calendar", "socket"]
SCALE = 20  # The inverse of the temperature, as in sentence-transformers.


def examples() -> dict[str, str]:
    """The first line of each function's docstring, and the function's name."""
    return {
        function.__doc__.strip().splitlines()[0]: f"{module}.{name}"
        for module in MODULES
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if function.__doc__ and not name.startswith("_")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="pairs in a step")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--dtype", default="bfloat16", help="what the model computes in")
    parser.add_argument("--output", default="fine-tuned", help="the folder to save in")
    options = parser.parse_args()

    encoder = fb.TextEncoder(options.model, options.dtype, param_dtype=jnp.float32)
    random = np.random.default_rng(0)
    pairs = random.permutation(list(examples().items()))
    held_out, training = np.split(pairs, [len(pairs) // 5])
    length = encoder.tokenize(training.ravel())["input_ids"].shape[1]

    def report(when: str) -> None:
        queries, documents = held_out.T
        scores = encoder.similarity(encoder.encode(queries), encoder.encode(documents))
        ranks = (scores >= scores.diagonal()[:, None]).sum(1)
        print(f"Mean reciprocal rank of held-out names {when}: {np.mean(1 / ranks):.2f}")

    def loss(model: fb.Bert, batch: dict, key: jax.Array) -> jax.Array:
        rows = encoder.embed(model, batch, dropout_key=key)
        queries, documents = jnp.split(rows / jnp.linalg.norm(rows, axis=1, keepdims=True), 2)
        # Each query's own document is the right one, and the batch's others are its negatives.
        logits, labels = SCALE * queries @ documents.T, jnp.arange(len(queries))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = optax.adamw(optax.cosine_decay_schedule(options.learning_rate, options.steps))

    @jax.jit
    def step(model: fb.Bert, state: optax.OptState, batch: dict, index: int) -> tuple:
        gradient = jax.grad(loss)(model, batch, jax.random.fold_in(jax.random.key(0), index))
        updates, state = optimizer.update(gradient, state, model)
        return optax.apply_updates(model, updates), state

    report("before")
    model, state = encoder.model, optimizer.init(encoder.model)
    for index in trange(options.steps, unit="step"):
        chosen = random.choice(training, options.batch, replace=False)
        # One length for all batches makes one compilation. Padding costs a GPU next to nothing.
        model, state = step(model, state, encoder.tokenize(chosen.T.ravel(), length=length), index)
    encoder.model = model
    report("after")
    encoder.save_pretrained(options.output)


if __name__ == "__main__":
    main()
