"""Every op as a plain float64 NumPy formula, with the signature of the public function.

Nothing here shares code with the package, so the references and the kernels cannot share a
mistake with it.
"""

import itertools
import math

import numpy as np


def erfc(x):
    return np.fromiter(map(math.erfc, x.flat), np.float64).reshape(x.shape)


ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x / 2 * erfc(-x / np.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "tanh": np.tanh,
}


def wide(x):
    """`x` in float64, with zero for an operand that is left out. It may be quantised."""
    if not hasattr(x, "rotated"):
        return np.asarray(0 if x is None else x).astype(np.float64)
    scale = wide(x.scale)
    real = wide(x.values) * scale.reshape(scale.shape + (1,) * (x.ndim - scale.ndim))
    return np.moveaxis(rotate(real, ROTATION.T) if x.rotated else real, -1, x.axis)


LARGEST = {"int8": 127, "float8_e4m3fn": 448}


def round_to(x, dtype):
    """The nearest 8-bit number, or the even one of two. fp8 has 3 fraction bits, down to 2**-6."""
    x = np.clip(x, -LARGEST[dtype.name], LARGEST[dtype.name])
    step = 1 if dtype.name == "int8" else np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, -6) - 3)
    return np.rint(x / step) * step


def largest_fits(x, dtype, axis=-1):
    """The scale that `quantize` finds."""
    return np.abs(x).max(axis, initial=1e-30) / LARGEST[dtype.name]


# A Hadamard transform of the columns that agree in bits 1 and 2 of their place in a block of 64.
# Then the column with the bits abcdef moves to decabf.
ROTATION = np.array(
    [
        [0 if (i ^ j) & 0b110 else (-1) ** (i & j & ~0b110).bit_count() / 4 for j in range(64)]
        for i in range(64)
    ]
)[:, np.argsort([(j & 0b110) << 3 | j & 0b1001 | j >> 3 & 0b110 for j in range(64)])]


def rotate(x, matrix=ROTATION):
    x = np.array(x, np.float64)
    if x.shape[-1] % 8 == 0:
        for end in range(64, x.shape[-1] + 1, 64):
            x[..., end - 64 : end] = x[..., end - 64 : end] @ matrix
    return x


def interleave(x):
    """`[..., tokens, channels]` as `[..., channels / 32, tokens, 32]`."""
    return np.stack(np.split(x, x.shape[-1] // 32, -1), -3)


def deinterleave(x):
    return np.concatenate(list(np.moveaxis(x, -3, 0)), -1)


def layer_norm(
    x,
    gamma,
    beta=None,
    *,
    bias=None,
    residual=None,
    norm_type="layer",
    epsilon=1e-12,
    return_sum=False,
    layout="plain",
    out_dtype=None,
):
    if layout == "interleaved":
        z = deinterleave(wide(x) + wide(residual))
        return interleave(layer_norm(z, gamma, beta, bias=bias, epsilon=epsilon))
    z = wide(x) + wide(bias) + wide(residual)
    centred = z if norm_type == "rms" else z - z.mean(-1, keepdims=True)
    standard = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    out = standard * wide(gamma) + wide(beta)
    return (out, z) if return_sum else out


def rms_norm(x, gamma, *, epsilon=1e-6, **options):
    return layer_norm(x, gamma, norm_type="rms", epsilon=epsilon, **options)


def rotated_pairs(x, positions, theta, scaling):
    """Each pair of `[..., tokens, heads, head_size]` turns as a complex number does."""
    half = x.shape[-1] // 2
    angles = np.asarray(positions)[..., None, None] * float(theta) ** (-np.arange(half) / half)
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles / scaling)
    return np.concatenate([turned.real, turned.imag], -1).astype(x.dtype)


def rope(
    x,
    positions,
    *,
    theta,
    scaling=1.0,
    gamma=None,
    epsilon=1e-6,
    rotated_heads=None,
    out_dtype=None,
):
    leading = np.broadcast_shapes(x.shape[:-2], np.shape(positions))
    out = np.broadcast_to(wide(x), leading + x.shape[-2:]).copy()
    heads = out[..., :rotated_heads, :]
    normed = heads if gamma is None else rms_norm(heads, gamma, epsilon=epsilon)
    heads[...] = rotated_pairs(normed, positions, theta, scaling)
    return out


def embedding_layer_norm(
    tables, ids, gamma, beta=None, *, epsilon=1e-12, combine="add", out_dtype=None
):
    rows = []
    for table, index in zip(tables, map(np.asarray, ids), strict=True):
        inside = (index >= 0) & (index < len(table))
        found = wide(np.asarray(table)[np.where(inside, index, 0)])
        rows.append(np.where(inside[..., None], found, np.nan))
    z = math.prod(rows) if combine == "multiply" else sum(rows)
    z = ACTIVATIONS["gelu"](z) if combine == "add_gelu" else z
    return layer_norm(z, gamma, beta, epsilon=epsilon)


def linear(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    gated=False,
    residual=None,
    norm=None,
    norm_type="layer",
    epsilon=1e-12,
    return_sum=False,
    out_dtype=None,
):
    y = wide(x) @ wide(weight) + wide(bias)
    y, factor = np.split(y, 2, -1) if gated else (y, 1)
    y = ACTIVATIONS[activation](y) * factor + wide(residual)
    options = {"norm_type": norm_type, "epsilon": epsilon, "return_sum": return_sum}
    return y if norm is None else layer_norm(y, *norm, **options)


def gemm(
    a, b, c=None, *, alpha=1.0, beta=0.0, transpose_a=False, transpose_b=False, out_dtype=None
):
    a = wide(a).swapaxes(-1, -2) if transpose_a else wide(a)
    b = wide(b).swapaxes(-1, -2) if transpose_b else wide(b)
    return wide(alpha) * (a @ b) + wide(beta) * np.where(beta == 0, 0, wide(c))


def weighted_mean(weights, value, scores):
    return weights @ value / weights.sum(-1, keepdims=True)


def mean_by_rounded_weights(weights, value, scores):
    """That of int8 attention."""
    return weighted_mean(np.rint(255 * weights), value, scores)


def visibility(
    tokens,
    key_tokens,
    mask=None,
    is_causal=False,
    local_window_size=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
):
    """Whether a query sees a key. It broadcasts to `[..., heads, tokens, key_tokens]`."""
    i, j = np.arange(tokens)[:, None], np.arange(key_tokens)
    visible = np.ones((1, tokens, key_tokens), bool)
    if mask is not None:
        visible = visible & np.asarray(mask)
    if is_causal:
        visible = visible & (j <= i)
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        visible = visible & (i - left <= j) & (j <= i + right)
    for position, lengths in [(i, query_seq_lengths), (j, key_value_seq_lengths)]:
        if lengths is not None:
            visible = visible & (position < np.asarray(lengths)[..., None, None, None])
    return visible


def dot_product_attention(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    implementation=None,
    return_residual=False,
    mean=weighted_mean,
):
    query, key, value = (wide(x).swapaxes(-2, -3) for x in (query, key, value))
    heads, tokens, head_size = query.shape[-3:]
    key, value = (np.repeat(x, heads // x.shape[-3], axis=-3) for x in (key, value))
    lengths = query_seq_lengths, key_value_seq_lengths
    visible = visibility(tokens, key.shape[-2], mask, is_causal, local_window_size, *lengths)
    scale = head_size**-0.5 if scale is None else wide(scale)
    # Padding may hold NaN or infinity, and a query that sees no key has a sum of zero.
    with np.errstate(invalid="ignore", divide="ignore"):
        scores = np.where(visible, scale * (query @ key.swapaxes(-1, -2)) + wide(bias), -np.inf)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.where(scores == -np.inf, 0, np.exp(scores - top))
        total = weights.sum(-1, keepdims=True)
        value = np.where(visible.any(-2)[..., None], value, 0)
        out = np.where(total == 0, 0, mean(weights, value, scores)).swapaxes(-2, -3)
        if mean is mean_by_rounded_weights:
            total = np.rint(255 * weights).sum(-1, keepdims=True) / 255
        residual = (top + np.log(total))[..., 0].swapaxes(-1, -2)
    return (out, residual) if return_residual else out


def _reordered(array, source, target):
    return np.einsum(f"...{source}->...{target}".replace("3", "Z"), wide(array))


def split_heads(qkv, key_heads):
    return np.split(qkv, [-2 * key_heads, -key_heads], -2)


def packed_attention(
    qkv,
    cu_seqlens,
    *,
    key_heads=None,
    max_seqlen=None,
    layout="T3NH",
    relative_bias=None,
    **options,
):
    qkv = split_heads(wide(qkv), key_heads) if key_heads else qkv
    if layout == "interleaved":
        qkv, options = deinterleave(wide(qkv)), options | {"relative_bias": relative_bias}
        out = packed_attention(qkv, cu_seqlens, layout="3NTH", **options)
        return interleave(out.swapaxes(-2, -3))
    if not isinstance(qkv, list | tuple):
        qkv = np.moveaxis(_reordered(qkv, layout, "3TNH"), -4, 0)
    cu_seqlens = np.asarray(cu_seqlens)
    leading = np.broadcast_shapes(cu_seqlens.shape[:-1], *(x.shape[:-3] for x in qkv))
    cu_seqlens = np.broadcast_to(cu_seqlens, leading + cu_seqlens.shape[-1:])
    qkv = [np.broadcast_to(wide(x), leading + x.shape[-3:]) for x in qkv]
    out = np.zeros(qkv[0].shape)
    for group in np.ndindex(leading):
        for begin, end in itertools.pairwise(cu_seqlens[group]):
            query, key, value = (x[group][begin:end] for x in qkv)
            bias = None
            if relative_bias is not None:
                reach, position = relative_bias.shape[1] // 2, np.arange(len(query))
                distance = np.clip(position - position[:, None], -reach, reach)
                bias = wide(relative_bias)[:, distance + reach]
            out[group][begin:end] = dot_product_attention(query, key, value, bias, **options)
    return out


def pack_key_mask(mask):
    mask = np.asarray(mask) != 0
    padded = np.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, -mask.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view("<u4")


def unpack_key_mask(key_mask, key_tokens):
    """As the `mask` of `dot_product_attention`."""
    if key_mask is None:
        return None
    octets = np.ascontiguousarray(key_mask, "<u4").view(np.uint8)
    bits = np.unpackbits(octets, axis=-1, count=key_tokens, bitorder="little")
    return bits[..., None, None, :] == 1


def padded_attention(qkv, key_mask=None, *, layout="BS3NH", **options):
    if layout == "interleaved":
        out = padded_attention(deinterleave(wide(qkv)), key_mask, layout="B3NSH", **options)
        return interleave(out)
    query, key, value = np.moveaxis(_reordered(qkv, layout, "3BSNH"), -5, 0)
    mask = unpack_key_mask(key_mask, key.shape[-3])
    out = dot_product_attention(query, key, value, mask=mask, **options)
    return _reordered(out, "BSNH", layout.replace("3", ""))
