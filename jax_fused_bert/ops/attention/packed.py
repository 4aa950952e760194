"""Attention on sequences that are packed end to end, with no padding."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.attention import options, packed_reference
from jax_fused_bert.ops.dropout import Dropout
from jax_fused_bert.ops.quantization import Quantized

_attention = Op(
    "packed_attention",
    packed_reference.reference,
    packed_reference.backward,
    backward_handler=True,
    activations=options.ACTIVATIONS,
)


def _length(op: str, name: str, length: int | None) -> int:
    return 0 if length is None else min(checks.count(op, name, length), options.UNLIMITED)


def _query_heads(op: str, qkv: inputs.Input, key_heads: int) -> int:
    heads = qkv.shape[-2] - 2 * key_heads if qkv.ndim >= 3 else 0
    if key_heads == 0 or heads <= 0 or heads % key_heads:
        raise ValueError(
            f"{op}: with key_heads={key_heads}, qkv must have shape [..., tokens, heads + 2 * "
            f"key_heads, head_size], where key_heads divides heads, got {qkv.shape}."
        )
    return heads


def packed_attention(
    qkv: ArrayLike | Quantized | tuple[Any, Any, Any],
    cu_seqlens: ArrayLike,
    *,
    key_heads: int | None = None,
    max_seqlen: int | None = None,
    length_limit: int | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    layout: str = "T3NH",
    local_window_size: int | tuple[int, int] | None = None,
    relative_bias: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
) -> Any:
    """Self-attention within each of the sequences in one buffer of tokens.

    One compiled program serves any lengths that fit the buffer.

    Args:
      qkv: By default `[..., tokens, 3, heads, head_size]`, read in place. Or a tuple
        `(query, key, value)`, each `[..., tokens, heads, head_size]`; `key` and `value` may then
        have fewer heads, a divisor of the query's. It may be `Quantized`, in int8 with one scale.
      cu_seqlens: Integers, `[..., sequences + 1]`, rising from 0: sequence `i` is the tokens from
        `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. It may be traced.
      key_heads: With it, `qkv` is `[..., tokens, heads + 2 * key_heads, head_size]`: the queries,
        keys and values of one product, read in place. It must divide `heads`.
      max_seqlen: The longest length expected. It helps choose a kernel, and never the answer.
      length_limit: A length that no sequence exceeds. Only the reference uses it, to give its loops
        a fixed length. Without it, devices that share a batch must agree on when to stop them.
      scale: Multiplies the scores; `1 / sqrt(head_size)` by default.
      is_causal: Whether a token sees only itself and earlier ones.
      layout: The order of the axes of `qkv`: `T` tokens, `3`, `N` heads, and last `H` head size.
        TensorRT's is "TN3H". For int8, "interleaved" takes `[..., 3, heads, head_size / 32, tokens,
        32]`, and gives the same without its `3` axis.
      local_window_size: `(left, right)`, or one int for both: token `i` sees only the tokens from
        `i - left` to `i + right`.
      relative_bias: `[heads, 2 * reach + 1]`, in any floating-point dtype. Query `i`'s score for
        key `j` gains `relative_bias[head, clip(j - i, -reach, reach) + reach]`.
      dropout_rate: The share of the probabilities to zero. The others are divided by
        `1 - dropout_rate`.
      dropout_key: The PRNG key that their mask is drawn from.
      out_dtype: The result's dtype. With int8 or float8_e4m3fn the result is `Quantized`. By
        default it is the floating-point dtype of `qkv`, or with `out_scale` int8.
      out_scale: The scale of an 8-bit result: by default 1 for fp8, and that of int8 values if
        they have only one.

    Returns:
      `[..., tokens, heads, head_size]`. Rows after the last sequence are zero.

    Example:
      >>> out = fb.packed_attention(qkv, jnp.array([0, 5, 12]))  # lengths 5 and 7
    """
    op = _attention.name
    options.check_layout(op, layout, "T3NH", qkv)
    heads, grouping = "heads", {}
    if key_heads is not None:
        if isinstance(qkv, list | tuple) or layout != "T3NH":
            raise ValueError(f"{op}: key_heads needs qkv as one array, and no layout.")
        first = value = options.checked(op, "qkv", qkv)
        grouping["key_heads"] = key_heads = checks.count(op, "key_heads", key_heads)
        heads, layout = str(_query_heads(op, first, key_heads)), "TNH"
        operands = inputs.by_group(op, "qkv", first, options.axes(layout, "all_heads"))
    elif isinstance(qkv, list | tuple):
        if len(qkv) != 3:
            raise ValueError(f"{op}: qkv must be one array or three, got {len(qkv)}.")
        if layout != "T3NH":
            raise ValueError(f"{op}: layout must be left out for three arrays, got {layout!r}.")
        (operands, (first, _, value)), layout = options.separate_operands(op, qkv, "tokens"), "TNH"
    else:
        layout = options.INTERLEAVED if layout == "interleaved" else layout
        first = value = options.checked(op, "qkv", qkv)
        operands = inputs.by_group(op, "qkv", first, options.axes(layout))
    tokens = first.shape[layout.index("T") - len(layout)] if first.ndim >= len(layout) else None
    operands["cu_seqlens"] = checks.offsets(op, cu_seqlens, tokens), "* offsets"
    if relative_bias is not None:
        relative_bias = checks.floating(op, "relative_bias", relative_bias)
        if relative_bias.ndim != 2 or relative_bias.shape[1] % 2 == 0:
            raise ValueError(
                f"{op}: relative_bias must have shape [heads, 2 * reach + 1], got "
                f"{relative_bias.shape}."
            )
        operands["relative_bias"] = relative_bias, f"{heads} distances"
    output = options.output(op, value, out_dtype, out_scale)
    dropout = Dropout.parse(op, value, output, dropout_rate, dropout_key)
    results = output.call(
        _attention,
        operands | dropout.operands(),
        options.axes(layout[1:] if layout == options.INTERLEAVED else "TNH", heads),
        saves=options.saves(output, "TNH", heads),
        max_seqlen=_length(op, "max_seqlen", max_seqlen),
        length_limit=_length(op, "length_limit", length_limit),
        **options.static_options(op, first, layout, scale, is_causal, local_window_size),
        **dropout.options("*"),
        **grouping,
    )
    return output.wrap(results)
