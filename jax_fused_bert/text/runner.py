"""Runs batches of tokens through a model, on devices that take turns at them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import Bert
from jax_fused_bert.ops.quantization import Quantized
from jax_fused_bert.text import pipeline
from jax_fused_bert.text.pooling import Pooler
from jax_fused_bert.text.tokenizer import Tokens

# Batches that each device may still be working on while the next chunk is tokenised.
_BATCHES_IN_FLIGHT = 8


class Runner:
    """A model and its pooler, with a copy on each device that has had work."""

    def __init__(self, model: Bert, pooler: Pooler, devices: Sequence[jax.Device]):
        self.model, self._pooler, self._devices = model, pooler, devices
        self._replicas: dict[jax.Device, tuple[Bert, Pooler]] = {}

    def run(
        self, program: Callable[..., jax.Array], batches: Iterator[tuple[Tokens, int]]
    ) -> Iterator[np.ndarray]:
        """Each batch's rows in order. The devices work while later batches are made."""

        def launch() -> Iterator[tuple[jax.Array, int]]:
            for device, (batch, count) in zip(itertools.cycle(self._devices), batches):
                # A mesh that the caller has set would claim all of its devices.
                with jax.set_mesh(None):
                    result = program(*self._replica(device), batch)
                result.copy_to_host_async()
                yield result, count

        for result, count in pipeline.run_ahead(launch(), _BATCHES_IN_FLIGHT * len(self._devices)):
            # The copy lets go of the batch's unused rows.
            yield np.asarray(result)[:count].astype(np.float32)

    def _replica(self, device: jax.Device) -> tuple[Bert, Pooler]:
        if device not in self._replicas:
            model, pooler = jax.device_put((self.model, self._pooler), device)
            if device.platform != "gpu" and not isinstance(model.layers.qkv_weight, Quantized):
                # Copying each layer's weights at every call would triple the time of a short text.
                model = dataclasses.replace(model, layers=model.layers.unstack())
            self._replicas[device] = model, pooler
        return self._replicas[device]


@functools.partial(jax.jit, static_argnames=("max_length", "prompt_length"))
def embed(
    model: Bert, pooler: Pooler, batch: Tokens, max_length: int, prompt_length: int
) -> jax.Array:
    """The program that gives embeddings. It leaves the model's head out."""
    encoder = dataclasses.replace(
        model, head=None, config=dataclasses.replace(model.config, head=None)
    )
    states = encoder.packed(*batch, max_seqlen=max_length).last_hidden_state
    return pooler(states, jnp.asarray(batch.cu_seqlens), prompt_length)


@functools.partial(jax.jit, static_argnames="max_length")
def classify(model: Bert, _: Pooler, batch: Tokens, max_length: int) -> jax.Array | None:
    """The program that gives logits."""
    return model.packed(*batch, max_seqlen=max_length).logits
