"""Embedding look-ups in any number of tables, combined and normalised in one pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.dropout import Dropout, drop_rows
from jax_fused_bert.ops.layer_norm import norm_options, normalize
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.output import Output, finish

_COMBINERS: dict[str, Callable[[list[jax.Array]], jax.Array]] = {
    "add": functools.partial(functools.reduce, jnp.add),
    "add_gelu": lambda rows: jax.nn.gelu(_COMBINERS["add"](rows), approximate=False),
    "multiply": functools.partial(functools.reduce, jnp.multiply),
}


@jax.custom_jvp
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    return widen(_rows(table, ids, jnp.nan))


@_look_up.defjvp
def _look_up_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Widening before the gather makes the gradient a wide scatter-add. In 16 bits, the sum over a
    # repeated id would stall after a few hundred tokens.
    return _look_up(*primals), _rows(widen(tangents[0]), primals[1], 0)


def _rows(table: jax.Array, ids: jax.Array, outside: float) -> jax.Array:
    return table.at[ids].get(mode="fill", fill_value=outside, wrap_negative_indices=False)


def _reference(
    operands: Arrays,
    *,
    tables: int,
    epsilon: float,
    combine: str,
    is_rms: bool = False,
    dropout_rate: float = 0,
    **output: Any,
) -> Arrays:
    ids = (inputs.counted(operands, operands[f"ids[{i}]"]) for i in range(tables))
    rows = [_look_up(operands[f"tables[{i}]"], own) for i, own in enumerate(ids)]
    z = _COMBINERS[combine](rows)
    y = drop_rows(normalize(z, operands, epsilon, is_rms), operands, dropout_rate)
    y, z = inputs.counted(operands, y), inputs.counted(operands, z)
    return finish(y, operands, **output) | {"sum": z}


_embedding = Op("embedding_layer_norm", _reference, backward_handler=True)


def embed(
    tables: Sequence[ArrayLike],
    ids: Sequence[ArrayLike],
    gamma: ArrayLike,
    beta: ArrayLike | None,
    epsilon: float,
    output: Output,
    *,
    combine: str = "add",
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    token_count: ArrayLike | None = None,
    norm_type: str = "layer",
    return_sum: bool = False,
) -> Any:
    """`embedding_layer_norm`, whose 8-bit result may stand for another dtype than the tables'.

    With `return_sum`, the combined rows come last, before their norm and any dropout. They have the
    floating-point dtype of `output`.
    """
    op = _embedding.name
    first = checks.floating(op, "tables[0]", tables[0])
    tokens, count = inputs.rows(op, token_count, np.shape(ids[0]))
    operands: inputs.Operands = {}
    for i, (given, index) in enumerate(zip(tables, ids, strict=True)):
        table = inputs.matching(op, f"tables[{i}]", given, "tables[0]", first)
        if table.ndim != 2 or table.shape[0] == 0:
            raise ValueError(
                f"{op}: tables[{i}] must have shape [rows, width] with at least one row, got "
                f"{table.shape}."
            )
        operands[f"tables[{i}]"] = table, f"rows{i} width"
        operands[f"ids[{i}]"] = checks.indices(op, f"ids[{i}]", index, table.shape[0]), tokens
    operands["gamma"] = checks.floating(op, "gamma", gamma), "width"
    operands["beta"] = checks.optional_floating(op, "beta", beta), "width"
    dropout = Dropout.parse(op, first, output, dropout_rate, dropout_key)
    results = output.call(
        _embedding,
        operands | count | dropout.operands(),
        f"{tokens} width",
        {"sum": (output.float_dtype if return_sum else None, f"{tokens} width")},
        tables=len(tables),
        **norm_options(op, norm_type, epsilon),
        combine=combine,
        **dropout.options(tokens),
    )
    return output.wrap(results, *([results["sum"]] if return_sum else []))


def embedding_layer_norm(
    tables: Sequence[ArrayLike],
    ids: Sequence[ArrayLike],
    gamma: ArrayLike,
    beta: ArrayLike | None = None,
    *,
    epsilon: float = 1e-12,
    combine: str = "add",
    token_count: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    rotate: bool = False,
    return_unquantized: bool = False,
) -> Any:
    """Computes `dropout(norm(tables[0][ids[0]] + tables[1][ids[1]] + ...))`, in float32.

    Args:
      tables: Arrays of `[rows, width]`, of one dtype and width but any heights.
      ids: An integer array for each table. Their shapes `[...]` broadcast together. An id outside
        its table is a ValueError if it is concrete, and gives a row of NaN if it is traced.
      gamma: The scale, `[width]`, in any floating-point dtype, as is `beta`.
      beta: The shift, `[width]`, or None.
      epsilon: Added to the variance.
      combine: How the tables' rows combine: "add", "add_gelu" for the exact GELU of their sum, or
        "multiply".
      token_count: As in `layer_norm`, as are `dropout_rate` and `dropout_key`.
      out_dtype: The result's dtype; that of the tables by default. With int8 or float8_e4m3fn the
        result is `Quantized`.
      out_scale: As in `layer_norm`, as are `rotate` and `return_unquantized`.

    Returns:
      `[..., width]`.

    Example:
      >>> x = fb.embedding_layer_norm([words, places], [input_ids, jnp.arange(128)], gamma, beta)
    """
    op = _embedding.name
    checks.choice(op, "combine", combine, _COMBINERS)
    for name, value in (("tables", tables), ("ids", ids)):
        if not isinstance(value, list | tuple):
            raise TypeError(
                f"{op}: {name} must be a list or tuple of arrays, got {type(value).__name__}."
            )
    if not tables or len(tables) != len(ids):
        raise ValueError(
            f"{op}: tables and ids must have the same length, at least 1, got {len(tables)} "
            f"and {len(ids)}."
        )
    first = checks.floating(op, "tables[0]", tables[0])
    output = Output.parse(op, first, out_dtype, out_scale, rotate, return_unquantized)
    return embed(
        tables,
        ids,
        gamma,
        beta,
        epsilon,
        output,
        combine=combine,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        token_count=token_count,
    )
