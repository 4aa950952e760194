"""Fine-tunes a classifier with optax, data-parallel over all local devices.

The task needs no download: to tell from a docstring which package of Python's it comes from.
"""

import argparse
import importlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tqdm import trange

import jax_fused_bert as fb

MODULES = ["logging", "decimal", "tarfile", "ipaddress", "mailbox", "asyncio"]
WORDS = 24


def docstrings(name: str) -> list[str]:
    """The first words of the docstrings of a module's classes and their methods."""
    classes = [x for _, x in inspect.getmembers(importlib.import_module(name), inspect.isclass)]
    members = [*classes, *(x for kind in classes for x in vars(kind).values() if callable(x))]
    texts = {" ".join((x.__doc__ or "").split()[:WORDS]) for x in members}
    return sorted(text for text in texts if len(text) > 30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--per-device", type=int, default=16, help="texts in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--dtype", default="bfloat16", help="what the model computes in")
    parser.add_argument("--output", help="a folder to save in, from which another run can go on")
    options = parser.parse_args()

    examples = [(text, label) for label, name in enumerate(MODULES) for text in docstrings(name)]
    texts, labels = zip(*examples, strict=True)
    encoder = fb.TextEncoder(options.model)
    data = encoder.tokenize(texts), np.array(labels)
    random = np.random.default_rng(0)
    held_out, training = np.split(random.permutation(len(texts)), [len(texts) // 5])

    head_key, dropout_key = jax.random.split(jax.random.key(0))
    model = fb.Bert.from_pretrained(
        options.model,
        dtype=options.dtype,
        param_dtype=jnp.float32,
        head="sequence_classification",
        id2label=MODULES,
        key=head_key,
    )
    warm_up = options.steps // 10
    schedule = optax.warmup_cosine_decay_schedule(0, options.learning_rate, warm_up, options.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))

    def loss(model: fb.Bert, inputs: dict, labels: jax.Array, key: jax.Array) -> jax.Array:
        logits = model(**inputs, dropout_key=key).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(model: fb.Bert, state: optax.OptState, batch: tuple, index: int) -> tuple:
        key = jax.random.fold_in(dropout_key, index)
        value, gradient = jax.value_and_grad(loss)(model, *batch, key)
        updates, state = optimizer.update(gradient, state, model)
        return optax.apply_updates(model, updates), state, value

    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    model, state = jax.device_put(
        (model, optimizer.init(model)), NamedSharding(mesh, PartitionSpec())
    )
    for index in (progress := trange(options.steps, unit="step")):
        rows = random.choice(training, options.per_device * mesh.size)
        batch = jax.tree.map(lambda x, rows=rows: x[rows], data)
        batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        model, state, value = step(model, state, batch, index)
        if index % 10 == 0:  # Reading the loss waits for the devices.
            progress.set_postfix(loss=float(value))

    inputs, answers = jax.tree.map(lambda x: x[held_out], data)
    accuracy = np.mean(model(**inputs).logits.argmax(-1) == answers)
    print(f"Accuracy on {len(held_out)} held-out texts of {len(MODULES)} classes: {accuracy:.2f}")
    if options.output:
        encoder.model = model
        encoder.save_pretrained(options.output)


if __name__ == "__main__":
    main()
