"""Meshes of CPU devices, and what XLA makes of a program on them."""

import re

import jax
from jax.sharding import AxisType

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def mesh_of(*axis_types):
    """One axis "a" of four devices, or "a" and "b" of two each."""
    shape, names = [((4,), ("a",)), ((2, 2), ("a", "b"))][len(axis_types) - 1]
    return jax.make_mesh(shape, names, axis_types, devices=jax.devices("cpu"))


def run_sharded(mesh, function, *args):
    """The result, and the kinds of communication in its program."""
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*args).compile()
        kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
        collectives = set(re.findall(rf" ({kinds})(?:-start)?\(", program.as_text()))
        return jax.block_until_ready(program(*args)), collectives
