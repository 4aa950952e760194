"""The model on several devices and in several processes, and attention sharded over heads."""

import os
import socket
import subprocess
import sys

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fused_bert as fb
from support import data_parallel, harness, models, oracles, stand_in
from support.data_parallel import infer, train

GRADIENTS = ("f32", "all-reduce")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_four_devices_equal_one(axis_type):
    assert not data_parallel.check(infer, axis_type)
    assert data_parallel.check(train, axis_type) == {GRADIENTS}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_inference_through_the_custom_calls_has_no_collective(axis_type):
    with stand_in.enabled() as calls:
        assert not data_parallel.check(infer, axis_type)
        assert calls


@pytest.mark.parametrize("masked", [False, True])
def test_a_mesh_of_one_device(masked):
    model, ids = models.random_model(models.TINY), harness.int32([[1, 2, 3], [4, 5, 0]])
    run = jax.jit(lambda ids: model(ids, ids != 0 if masked else None).last_hidden_state)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices("cpu")[:1])):
        states = run(jax.device_put(ids, P("data")))
    harness.assert_close(states, run(ids))


def test_two_processes_equal_one_device():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", data_parallel.__name__, address, "2"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    options = {
        "env": os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    processes = [subprocess.Popen([*command, str(index)], **options) for index in range(2)]
    try:
        for process in processes:
            said = process.communicate(timeout=300)[0]
            assert process.returncode == 0
            assert "infer []\n" in said
            assert f"train {[GRADIENTS]}\n" in said
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("packed", [False, True])
def test_attention_shards_over_heads_under_shard_map(packed):
    qkv, bias = harness.normal(0, (12, 3, 8, 4), "f4"), harness.normal(1, (8, 5), "f4")

    def attend(ops, qkv, bias):
        if packed:
            return ops.packed_attention(qkv, harness.int32([0, 5, 11]), relative_bias=bias)
        return ops.dot_product_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], is_causal=True)

    sharded = jax.shard_map(
        lambda *arrays: attend(fb, *arrays),
        mesh=jax.make_mesh((4,), ("heads",), (AxisType.Auto,), devices=jax.devices("cpu")),
        in_specs=(P(None, None, "heads"), P("heads")),
        out_specs=P(None, "heads"),
    )
    with stand_in.enabled() as calls:
        harness.assert_close(jax.jit(sharded)(qkv, bias), attend(oracles, qkv, bias))
        assert [call["out"][-2] for call in calls] == [2] * 4
