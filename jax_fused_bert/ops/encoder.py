"""All layers of an encoder: a call of `encoder_layer` each, or for training one call in all.

Training in one call lets the backward kernels write straight into the gradients of the stacked
parameters, fuse the activation's gradient into the next layer's product, and stop at the token
count that is on the device. Inference keeps a call for each layer, since XLA makes a CUDA graph
only of several calls.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import inputs, products
from jax_fused_bert.ops.attention.packed import length_hint
from jax_fused_bert.ops.dropout import split_seeds
from jax_fused_bert.ops.encoder_layer import (
    DROPOUT_SITES,
    LayerDropout,
    Stream,
    composed_layer,
    encoder_layer,
)
from jax_fused_bert.ops.layers import AXES, WEIGHTS, Layers
from jax_fused_bert.ops.numerics import allows_tf32, widen

# What a layer's backward reads besides its input, by the width of a token's row.
_ACTIVATIONS = {
    "qkv": "qkv_width",
    "attended": "width",
    "attention_projected": "width",
    "normed": "width",
    "slopes": "inner",
    "activated": "inner",
    "output_projected": "width",
}


def _rounded(layers: Layers, dtype: Any) -> Layers:
    return layers._replace(**{name: getattr(layers, name).astype(dtype) for name in WEIGHTS})


def _reference(
    operands: Arrays, *, remat: bool, tf32: bool, unroll: bool = False, **options: Any
) -> Arrays:
    x, cu_seqlens = operands["x"], operands["cu_seqlens"]
    real = (jnp.arange(x.shape[0]) < cu_seqlens[-1])[:, None]
    rates = tuple(options.pop(f"{site}_rate") for site in DROPOUT_SITES)

    def step(x: jax.Array, own: tuple[Layers, Any, Any]) -> tuple[jax.Array, None]:
        layer, relative_bias, seeds = own
        extras = {"relative_bias": relative_bias, "dropout": LayerDropout(rates, seeds)}
        layer = _rounded(layer, x.dtype)
        return composed_layer(Stream(None, x), cu_seqlens, layer, **extras, **options).x, None

    layers = Layers._make(operands[name] for name in Layers._fields)
    stacks = layers, operands.get("relative_bias"), operands.get("dropout_seeds")
    with jax.default_matmul_precision("default" if tf32 else "highest"):
        body = jax.checkpoint(step, prevent_cse=unroll) if remat else step
        x, _ = jax.lax.scan(body, jnp.where(real, x, 0), stacks, unroll=unroll)
    return {"out": jnp.where(real, x, 0)}


_encoder = Op("encoder", _reference, backward_handler=True)


def _for_training(
    x: jax.Array,
    cu_seqlens: jax.Array,
    layers: Layers,
    relative_bias: jax.Array | None,
    *,
    seeds: jax.Array | None = None,
    rates: tuple[float, ...] = LayerDropout().rates,
    remat: bool,
    heads: int,
    activation: str,
    epsilon: float,
    max_seqlen: int | None,
    length_limit: int = 0,
) -> jax.Array:
    depth = len(layers.qkv_bias)
    if relative_bias is not None:
        # A copy for each layer gives each a gradient of its own to write.
        relative_bias = jax.lax.broadcast(widen(relative_bias), [depth])
    arrays: Arrays = {"x": x, "cu_seqlens": cu_seqlens, **layers._asdict()}
    arrays |= {"relative_bias": relative_bias, "dropout_seeds": seeds}
    options: dict[str, Any] = {f"{x}_rate": r for x, r in zip(DROPOUT_SITES, rates, strict=True)}
    options |= {"heads": heads, "activation": activation, "epsilon": float(epsilon)}
    options |= {"max_seqlen": length_hint(_encoder.name, max_seqlen), "length_limit": length_limit}
    options |= {"remat": remat, "tf32": allows_tf32()}
    return (_op_by_op if products.is_composed(x) else _in_one_call)(arrays, options)


def _in_one_call(arrays: Arrays, options: dict[str, Any]) -> jax.Array:
    dtype, depth, rows = arrays["x"].dtype, len(arrays["qkv_bias"]), "* tokens width"
    axes = {"x": rows, "cu_seqlens": "* offsets", "relative_bias": "layers heads distances"}
    axes["dropout_seeds"] = f"* layers {len(DROPOUT_SITES)} 2"
    for name, own in AXES.items():
        axes[name] = " ".join(["layers", *own]).replace("attended", "width")
    operands: inputs.Operands = {name: (x, axes[name]) for name, x in arrays.items()}
    for name in WEIGHTS:
        if arrays[name].dtype != dtype:
            # The kernels read this copy, and give the original its gradient unrounded.
            rounded = jax.lax.stop_gradient(arrays[name]).astype(dtype)
            operands[f"rounded_{name}"] = rounded, axes[name]
    saves: dict[str, Any] = {"states": (dtype, f"* {depth - 1} tokens width")}
    if not options["remat"]:
        saves |= {name: (dtype, f"* layers tokens {size}") for name, size in _ACTIVATIONS.items()}
        saves["statistics"] = jnp.float32, f"* layers tokens {options['heads']} 2"
    return _encoder(operands, {"out": (dtype, rows)}, saves=saves, **options)["out"]


def _op_by_op(operands: Arrays, options: dict[str, Any]) -> jax.Array:
    """The reference, traced in place. Behind the op, its gradient would run the layers again."""
    axes = {"x": "(t,w)", "cu_seqlens": "(n)", "dropout_seeds": "(l,s,k)"}
    names = [name for name in axes if operands[name] is not None]

    def one_group(*arrays: jax.Array) -> jax.Array:
        own = operands | dict(zip(names, arrays, strict=True))
        # On a GPU a loop's copies of the activations cost much, and on a CPU compiling does.
        return _reference(own, unroll=jax.default_backend() == "gpu", **options)["out"]

    signature = ",".join(axes[name] for name in names) + "->(t,w)"
    return jnp.vectorize(one_group, signature=signature)(*map(operands.get, names))


@jax.jit
def unstack(layers: Layers) -> list[Layers]:
    """Floating-point layers as stacks of one. The reference copies its part of a taller stack."""
    ranges = (slice(i, i + 1) for i in range(len(layers.qkv_bias)))
    return [jax.tree.map(operator.itemgetter(own), layers) for own in ranges]


def encoder(
    stream: Stream,
    cu_seqlens: jax.Array,
    layers: Layers | list[Layers],
    *,
    relative_bias: jax.Array | None = None,
    dropout_rates: tuple[float, ...] = LayerDropout().rates,
    dropout_key: jax.Array | None = None,
    remat: bool = False,
    zero_spare_rows: bool = True,
    **options: Any,
) -> jax.Array:
    """Runs all layers of a post-norm encoder on packed tokens.

    Args:
      stream: As in `encoder_layer`, as are `cu_seqlens`, `relative_bias` and `zero_spare_rows`.
      layers: Floating-point weights are rounded to the dtype of the stream. For inference it
        may be a list from `unstack`.
      dropout_rates: One for each of `DROPOUT_SITES`.
      dropout_key: Without it there is no dropout.
      remat: Whether a gradient keeps only each layer's input, and computes the rest again.
      **options: `heads`, `activation`, `epsilon`, `max_seqlen` and `length_limit`, as in
        `encoder_layer`.
    """
    if isinstance(layers, list):
        for own in layers:
            x = encoder(stream, cu_seqlens, own, relative_bias=relative_bias, **options)
            stream = Stream(None, x)
        return stream.x
    depth = len(layers.qkv_bias)
    train: Callable[..., jax.Array] = functools.partial(_for_training, remat=remat, **options)

    def by_layer(s: Stream, cu_seqlens: jax.Array, layers: Layers, bias: Any) -> jax.Array:
        for index in range(depth):
            zeros = zero_spare_rows and index == depth - 1
            s = encoder_layer(
                s, cu_seqlens, layers, index, relative_bias=bias, zero_spare_rows=zeros, **options
            )
        return s.x

    if stream.operand is not None:
        return by_layer(stream, cu_seqlens, layers, relative_bias)
    if dropout_key is not None and any(dropout_rates):
        groups = jnp.broadcast_shapes(stream.x.shape[:-2], cu_seqlens.shape[:-1])
        seeds = split_seeds(dropout_key, (*groups, depth, len(DROPOUT_SITES)))
        rates = tuple(map(float, dropout_rates))
        return train(stream.x, cu_seqlens, layers, relative_bias, seeds=seeds, rates=rates)

    @jax.custom_jvp
    def infer(x: jax.Array, cu_seqlens: jax.Array, layers: Layers, bias: Any) -> jax.Array:
        return by_layer(Stream(None, x), cu_seqlens, _rounded(layers, x.dtype), bias)

    def differentiate(primals: Any, tangents: Any) -> Any:
        # What has no tangent is held fixed, so that frozen weights cost no gradient.
        (leaves, tree), moves = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        varied = [i for i, x in enumerate(moves) if not isinstance(x, SymbolicZero)]

        def run(*arrays: jax.Array) -> jax.Array:
            given = dict(zip(varied, arrays, strict=True))
            return train(*jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)]))

        return jax.jvp(run, [leaves[i] for i in varied], [moves[i] for i in varied])

    infer.defjvp(differentiate, symbolic_zeros=True)
    return infer(stream.x, cu_seqlens, layers, relative_bias)
