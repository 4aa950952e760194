"""Inference and a training step on a batch that is sharded over all devices, against one device.

As a script, it is one process of several: `data_parallel.py ADDRESS PROCESSES INDEX`.
"""

import dataclasses
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def infer(model, ids, mask, _):
    return model(ids, mask)


def train(model, ids, mask, labels):
    def loss(model):
        return -(jax.nn.log_softmax(model(ids, mask).logits) * labels).sum()

    return jax.tree.map(lambda x, slope: x - 0.1 * slope, model, jax.grad(loss)(model))


def check(function, axis_type):
    """Holds each local shard to the result of one device, and returns the program's collectives."""
    from support import models  # Only once the processes have met, since it starts JAX.

    fields = {"model_type": "roberta", "num_hidden_layers": 1, "head": "sequence_classification"}
    model = models.random_model(dataclasses.replace(models.TINY, **fields))
    ids = np.random.default_rng(0).integers(2, 50, (8, 6), np.int32)
    batch = ids, ids > 15, np.eye(2, dtype=np.float32)[ids[:, 0] % 2]
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        expected = jax.device_get(jax.jit(function)(model, *batch))

    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))

    def place(tree, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
        )

    arguments = place(model), *place(batch, "data")
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*arguments).compile()
        actual = program(*arguments)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        for shard in got.addressable_shards:
            np.testing.assert_allclose(shard.data, wanted[shard.index], rtol=1e-4, atol=2e-5)
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf"= \(?([a-z]+\d*)\[.* ({kinds})(?:-start)?\(", program.as_text()))


if __name__ == "__main__":
    address, processes, index = sys.argv[1], *map(int, sys.argv[2:])
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    jax.distributed.initialize(
        address,
        processes,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert jax.process_count() == processes
    for function in (infer, train):
        print(function.__name__, sorted(check(function, AxisType.Auto)))
