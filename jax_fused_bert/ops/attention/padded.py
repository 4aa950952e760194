"""Attention on padded batches."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.attention import options, padded_reference
from jax_fused_bert.ops.attention.key_mask import mask_words, pack_key_mask
from jax_fused_bert.ops.dropout import Dropout
from jax_fused_bert.ops.numerics import wide_dtype
from jax_fused_bert.ops.quantization import Quantized

_attention = Op(
    "padded_attention",
    padded_reference.reference,
    backward_handler=True,
    activations=options.ACTIVATIONS,
    summed=["bias"],
)


def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
) -> Any:
    """A drop-in for `jax.nn.dot_product_attention`, with dropout.

    It differs in one way: a query that sees no key gives zeros, and a residual of minus infinity.

    Args:
      query: `[..., tokens, heads, head_size]`. It, `key` and `value` may all be `Quantized`, in
        int8 with one scale each.
      key: `[..., key_tokens, key_heads, head_size]`, where `key_heads` divides `heads`.
      value: Shaped like `key`.
      bias: Added to the scores; broadcasts to `[..., heads, tokens, key_tokens]`.
      mask: Booleans, true where a query sees a key; broadcasts like `bias`. One of shape
        `[..., 1, 1, key_tokens]` is the fastest, since tiles of hidden keys are skipped.
      scale: Multiplies the scores; `1 / sqrt(head_size)` by default.
      is_causal: Whether query `i` sees only keys up to `i`.
      query_seq_lengths: Integers, `[...]`. Later queries give zeros and cost no arithmetic.
      key_value_seq_lengths: Integers, `[...]`. Later keys are never read.
      local_window_size: `(left, right)`, or one int for both: query `i` sees only the keys from
        `i - left` to `i + right`.
      implementation: "xla" runs the jax.numpy reference; None and "cudnn" run our kernels.
      return_residual: Whether to return the scores' log-sum-exp too, `[..., tokens, heads]`. As in
        JAX, it has the dtype of `query` and no gradient.
      dropout_rate: As in `packed_attention`, as are `dropout_key`, `out_dtype` and `out_scale`.

    Returns:
      `[..., tokens, heads, head_size]`, or that and the residual.

    Example:
      >>> out = fb.dot_product_attention(q, k, v, mask=attention_mask[:, None, None, :] == 1)
    """
    op = "dot_product_attention"
    checks.choice(op, "implementation", implementation, [None, "xla", "cudnn"])
    operands, (query, key, value) = options.separate_operands(op, (query, key, value), "key_tokens")
    output = options.output(op, value, out_dtype, out_scale)
    dropout = Dropout.parse(op, value, output, dropout_rate, dropout_key)
    if isinstance(scale, jax.core.Tracer):
        operands["traced_scale"] = scale.astype(wide_dtype(query.dtype)), ""
        scale = None

    def per_score(array: jax.Array) -> tuple[jax.Array, str]:
        return jnp.expand_dims(array, range(3 - array.ndim)), "* heads? tokens? key_tokens?"

    if bias is not None:
        bias = checks.array(op, "bias", bias)
        if not jnp.issubdtype(bias.dtype, jnp.inexact):
            bias = bias.astype(jnp.float32)
        operands["bias"] = per_score(checks.floating(op, "bias", bias))
    if mask is not None:
        mask, axes = per_score(checks.array(op, "mask", mask))
        if mask.dtype != jnp.bool_:
            raise TypeError(f"{op}: mask must be booleans, got {mask.dtype}.")
        if mask.shape[-3:] == (1, 1, *key.shape[-3:-2]):
            operands["key_mask"] = pack_key_mask(mask[..., 0, 0, :]), "* words"
        else:
            operands["mask"] = mask, axes
    for name, lengths in [
        ("query_seq_lengths", query_seq_lengths),
        ("key_value_seq_lengths", key_value_seq_lengths),
    ]:
        if lengths is not None:
            operands[name] = checks.integers(op, name, lengths), "*"
    results = output.call(
        _attention,
        operands | dropout.operands(),
        options.axes("TNH"),
        {"lse": (wide_dtype(query.dtype) if return_residual else None, options.axes("TN"))},
        saves=options.saves(output, "TNH"),
        caller=op,
        use_kernels=implementation != "xla",
        **options.static_options(op, query, "TNH", scale, is_causal, local_window_size),
        **dropout.options("*"),
    )
    if query.ndim == 3 and results["out"].shape == (1, *query.shape):
        # JAX gives an unbatched query its lengths as [1], and its bias and mask four axes.
        results = {name: result[0] for name, result in results.items()}
    if return_residual:
        lse = jax.lax.stop_gradient(results["lse"]).astype(inputs.float_dtype(query))
        return output.wrap(results, lse)
    return output.wrap(results)


def padded_attention(
    qkv: ArrayLike | Quantized,
    key_mask: ArrayLike | None = None,
    *,
    layout: str = "BS3NH",
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
) -> Any:
    """Self-attention on a padded batch, reading queries, keys and values from one array in place.

    Args:
      qkv: By default `[..., batch, length, 3, heads, head_size]`. It may be `Quantized`, in int8
        with one scale.
      key_mask: uint32 `[..., batch, ceil(length / 32)]`, from `pack_key_mask` or
        `key_mask_from_cu_seqlens`. It hides keys only: padding rows attend like any other.
      layout: The order of the axes of `qkv`: `B` batch, `S` length, `3`, `N` heads and `H` head
        size. It starts with "BS" or "SB" and ends in "H". TensorRT's is "SBN3H". For int8,
        "interleaved" takes `[..., batch, 3, heads, head_size / 32, length, 32]`.
      scale: Multiplies the scores; `1 / sqrt(head_size)` by default.
      is_causal: Whether query `i` sees only keys up to `i`.
      local_window_size: As in `dot_product_attention`.
      dropout_rate: As in `packed_attention`, as are `dropout_key`, `out_dtype` and `out_scale`.

    Returns:
      An array in the layout of `qkv` without its `3` axis.

    Example:
      >>> out = fb.padded_attention(qkv, fb.pack_key_mask(attention_mask), layout="SBN3H")
    """
    op = _attention.name
    options.check_layout(op, layout, "BS3NH", qkv)
    interleaved = layout == "interleaved"
    if not interleaved and layout[:2] not in ("BS", "SB"):
        raise ValueError(f"{op}: layout must start with 'BS' or 'SB', got {layout!r}.")
    qkv = options.checked(op, "qkv", qkv)
    if qkv.ndim < 5:
        raise ValueError(f"{op}: qkv must have the five axes {layout!r}, got {qkv.shape}.")
    # A batch axis in front is a leading axis like any other, and can be sharded.
    layout = options.INTERLEAVED if interleaved else layout.replace("S", "T").removeprefix("B")
    words = mask_words(qkv.shape[layout.index("T") - len(layout)])
    if key_mask is not None and (dtype := checks.array(op, "key_mask", key_mask).dtype) != "uint32":
        raise TypeError(f"{op}: key_mask must be uint32 from pack_key_mask, got {dtype}.")
    output = options.output(op, qkv, out_dtype, out_scale)
    dropout = Dropout.parse(op, qkv, output, dropout_rate, dropout_key)
    sequences = "* batch" if "B" in layout else "*"
    operands = inputs.by_group(op, "qkv", qkv, options.axes(layout))
    operands["key_mask"] = key_mask, f"{sequences} {words}"
    results = output.call(
        _attention,
        operands | dropout.operands(),
        options.axes(layout.replace("3", "")),
        saves=options.saves(output, layout.replace("3", "")),
        **options.static_options(op, qkv, layout, scale, is_causal, local_window_size),
        **dropout.options(sequences),
    )
    return output.wrap(results)
