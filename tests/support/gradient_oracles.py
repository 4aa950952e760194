"""Every op with dropout and its backward, as plain NumPy formulas that share no package code.

In float64 they are the oracle. With every intermediate array rounded they are the yardstick.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from support import oracles
from support.oracles import ACTIVATIONS


def philox(counter, key):
    """Philox4x32-7. The words of the counter broadcast."""
    a, b, c, d = (np.asarray(word).astype(np.uint64) for word in counter)
    first, second = map(int, key)
    for _ in range(7):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = q >> 32 ^ b ^ first, q & 0xFFFFFFFF, p >> 32 ^ d ^ second, p & 0xFFFFFFFF
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return np.broadcast_arrays(a, b, c, d)


@dataclasses.dataclass(frozen=True)
class Dropout:
    """The masks of an op's arguments, with a key of two words.

    `number` names the call's rows or groups, if they are not counted from 0.
    """

    dropout_rate: float = 0.0
    dropout_key: np.ndarray | None = None
    dropout_mask: np.ndarray | None = None
    number: np.ndarray | None = None

    def numbers(self, shape):
        return np.arange(math.prod(shape)).reshape(shape) if self.number is None else self.number

    def _verdicts(self, *counter):
        """Eight for each counter, on a new last axis."""
        words = np.stack(philox(counter, self.dropout_key), -1).astype("<u4")
        return words.view("<u2") >= round(self.dropout_rate * 2**16)

    def of_rows(self, shape):
        """A draw decides 8 neighbours in a row."""
        if self.dropout_key is None:
            return self.dropout_mask
        j, number = np.arange(shape[-1]), self.numbers(shape[:-1])[..., None]
        return self._verdicts(np.arange(-(-len(j) // 8)), number, 0, 0)[..., j // 8, j % 8]

    def of_scores(self, number, first_token, heads, tokens, keys):
        """A draw decides queries `i` and `i + 8` by keys `2j`, `2j + 1`, `2j + 8` and `2j + 9`."""
        if self.dropout_key is None:
            return None
        i, j = np.arange(tokens)[:, None], np.arange(keys)
        columns, rows = np.arange(-(-keys // 16) * 4), first_token + i[i & 8 == 0][:, None]
        heads, number = np.arange(heads)[:, None, None], np.asarray(number)[..., None, None, None]
        row, column = i // 16 * 8 + i % 8, j // 16 * 4 + j % 8 // 2
        place = (j & 8) // 2 + (i & 8) // 4 + j % 2
        return self._verdicts(columns, rows, heads, number)[..., row, column, place]

    def apply(self, x, kept):
        if kept is None:
            return x
        return np.where(kept, x * (1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0), 0)


def _gelu_tanh_derivative(x):
    c = math.sqrt(2 / math.pi)
    t = np.tanh(c * (x + 0.044715 * x * x * x))
    return (1 + t) / 2 + x / 2 * (1 - t * t) * c * (1 + 3 * 0.044715 * x * x)


def _silu_derivative(x):
    s = (1 + np.tanh(x / 2)) / 2
    return s + x * s * (1 - s)


DERIVATIVES = {
    None: np.ones_like,
    "gelu": lambda x: oracles.erfc(-x / 2**0.5) / 2 + x * np.exp(-x * x / 2) / (2 * np.pi) ** 0.5,
    "gelu_tanh": _gelu_tanh_derivative,
    "relu": lambda x: x > 0,
    "silu": _silu_derivative,
    "tanh": lambda x: 1 - np.tanh(x) ** 2,
}


def sum_to(shape, terms):
    """The gradient of an operand of `shape`, from that of its broadcast form."""
    padded = (1,) * (terms.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return terms.sum(axes, np.float64).reshape(shape)


def _transposed(x):
    return x.swapaxes(-1, -2)


def _reordered(x, source, target):
    return np.einsum(f"...{source}->...{target}".replace("3", "Z"), x)


@dataclasses.dataclass
class Formulas:
    """Each method takes its results' cotangents and the op's arguments, in float32 or float64.

    It returns the results, and each argument's gradient by name, still to be passed to `sum_to`.

    Attributes:
      rounded: Applied to every intermediate array.
      dropout: Stands for the op's dropout arguments.
      stored: Applied to the result that attention's backward reads again.
    """

    rounded: Callable = lambda x: x
    dropout: Dropout = dataclasses.field(default_factory=Dropout)
    stored: Callable = lambda x: x

    def _norm(self, d_out, z, gamma, beta, epsilon, norm_type):
        def centre(x):
            return x if norm_type == "rms" else x - x.mean(-1, keepdims=True)

        centred, beta = centre(z), 0 if beta is None else beta
        inverse = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
        standard, d = self.rounded(centred * inverse), self.rounded(d_out * gamma)
        along = (d * standard).mean(-1, keepdims=True)
        d_z = self.rounded(inverse * (centre(d) - standard * along))
        return standard * gamma + beta, d_z, self.rounded(d_out * standard), d_out

    def layer_norm(
        self,
        cotangents,
        x,
        gamma,
        beta=None,
        bias=0,
        residual=0,
        epsilon=1e-12,
        dropout_at="input",
        norm_type="layer",
    ):
        r, drop, d_out = self.rounded, self.dropout.apply, cotangents[0]
        kept = self.dropout.of_rows(d_out.shape)
        before, after = (kept, None) if dropout_at == "input" else (None, kept)
        z = np.broadcast_to(r(drop(r(x + bias), before) + residual), d_out.shape)
        out, d_z, d_gamma, d_beta = self._norm(
            r(drop(d_out, after)), z, gamma, beta, epsilon, norm_type
        )
        d_z = r(d_z + sum(cotangents[1:]))
        d_x = r(drop(d_z, before))
        gradients = {"x": d_x, "bias": d_x, "residual": d_z, "gamma": d_gamma, "beta": d_beta}
        return (drop(out, after), z), gradients

    def rms_norm(self, cotangents, epsilon=1e-6, **arguments):
        return self.layer_norm(cotangents, epsilon=epsilon, norm_type="rms", **arguments)

    def rope(
        self,
        cotangents,
        x,
        positions,
        theta,
        scaling=1,
        gamma=None,
        epsilon=1e-6,
        rotated_heads=None,
    ):
        r, (d_out,), gradients = self.rounded, cotangents, {}
        out, d_x = np.broadcast_to(x, d_out.shape).copy(), d_out.copy()
        heads, d_heads = out[..., :rotated_heads, :], d_x[..., :rotated_heads, :]
        d_heads[...] = r(oracles.rotated_pairs(d_heads, -positions, theta, scaling))
        if gamma is not None:
            heads[...], d_heads[...], gradients["gamma"], _ = self._norm(
                d_heads, heads, gamma, None, epsilon, "rms"
            )
        heads[...] = oracles.rotated_pairs(r(heads), positions, theta, scaling)
        return (out,), gradients | {"x": d_x}

    def embedding_layer_norm(
        self,
        cotangents,
        tables,
        ids,
        gamma,
        beta=None,
        epsilon=1e-12,
        combine="add",
        norm_type="layer",
    ):
        r, drop, d_out = self.rounded, self.dropout.apply, cotangents[0]
        ids = [np.broadcast_to(index, d_out.shape[:-1]) for index in ids]
        inside = [(i >= 0) & (i < len(table)) for table, i in zip(tables, ids, strict=True)]
        rows = [
            np.where(valid[..., None], table[np.where(valid, index, 0)], np.nan)
            for table, index, valid in zip(tables, ids, inside, strict=True)
        ]
        combined = r(math.prod(rows) if combine == "multiply" else sum(rows))
        activation, kept = {"add_gelu": "gelu"}.get(combine), self.dropout.of_rows(d_out.shape)
        z = r(ACTIVATIONS[activation](combined))
        out, d_z, d_gamma, d_beta = self._norm(
            r(drop(d_out, kept)), z, gamma, beta, epsilon, norm_type
        )
        d_z, gradients = (
            r((d_z + sum(cotangents[1:])) * DERIVATIVES[activation](combined)),
            {"gamma": d_gamma, "beta": d_beta},
        )
        for i, (table, index, valid) in enumerate(zip(tables, ids, inside, strict=True)):
            d_rows = r(d_z * math.prod(rows[:i] + rows[i + 1 :])) if combine == "multiply" else d_z
            gradients[f"tables[{i}]"] = np.zeros(table.shape, d_rows.dtype)
            np.add.at(gradients[f"tables[{i}]"], index[valid], d_rows[valid])
        return (drop(out, kept), z), gradients

    def linear(
        self,
        cotangents,
        x,
        weight,
        bias=0,
        activation=None,
        gated=False,
        residual=0,
        norm=None,
        epsilon=1e-12,
        norm_type="layer",
    ):
        r, d_z, gradients = self.rounded, cotangents[0], {}
        before = r(r(x @ weight) + bias)
        before, factor = np.split(before, 2, -1) if gated else (before, 1)
        activated = r(ACTIVATIONS[activation](before))
        out = z = r(r(activated * factor) + residual)
        if norm is not None:
            out, d_z, *d_norm = self._norm(d_z, z, *norm, epsilon, norm_type)
            d_z = r(d_z + sum(cotangents[1:]))
            gradients = dict(zip(["norm[0]", "norm[1]"], d_norm, strict=True))
        d = r(d_z * r(DERIVATIVES[activation](before).astype(d_z.dtype) * factor))
        d = np.concatenate([d, r(d_z * activated)], -1) if gated else d
        rows = np.broadcast_to(x, d.shape[:-1] + x.shape[-1:]).reshape(-1, x.shape[-1])
        gradients["weight"] = rows.T @ d.reshape(-1, d.shape[-1])
        return (out, z), gradients | {"x": r(d @ weight.T), "bias": d, "residual": d_z}

    def gemm(self, cotangents, a, b, c=0, alpha=1, beta=0, transpose_a=False, transpose_b=False):
        r, (d_out,) = self.rounded, cotangents
        first, second = (_transposed if x else np.asarray for x in (transpose_a, transpose_b))
        a, b, d = first(a), second(b), r(alpha * d_out)
        product = r(a @ b)
        gradients = {"a": first(r(d @ _transposed(b))), "b": second(r(_transposed(a) @ d))}
        gradients |= {"c": beta * d_out, "alpha": r(d_out * product), "beta": r(d_out * c)}
        return (alpha * product + beta * c,), gradients

    def _attend(self, d_out, query, key, value, bias, visible, scale, first_token, number):
        """`bias` and `visible` broadcast to `[..., heads, tokens, key_tokens]`."""
        r, drop, (tokens, heads, head_size) = self.rounded, self.dropout.apply, query.shape[-3:]
        key_heads, scale = key.shape[-2], head_size**-0.5 if scale is None else scale
        key, value = (np.repeat(x, heads // key_heads, -2) for x in (key, value))
        d_out, query = (
            np.where(visible.any(-1)[..., None], x.swapaxes(-2, -3), 0) for x in (d_out, query)
        )
        key, value = (
            np.where(visible.any(-2)[..., None], x.swapaxes(-2, -3), 0) for x in (key, value)
        )
        products = r(query @ _transposed(key))
        scores = np.where(visible, r(scale * products) + bias, -np.inf)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        weights = r(weights / np.where(top == -np.inf, 1, weights.sum(-1, keepdims=True)))
        kept = self.dropout.of_scores(number, first_token, heads, tokens, key.shape[-2])
        dropped, d_out = r(drop(weights, kept)), r(d_out)
        out = r(dropped @ value)
        delta = (d_out * self.stored(out)).sum(-1, keepdims=True)
        d_scores = r(weights * (drop(r(d_out @ _transposed(value)), kept) - delta))

        def by_key_head(x):
            x = r(x).swapaxes(-2, -3)
            return x.reshape(*x.shape[:-2], key_heads, heads // key_heads, head_size).sum(-2)

        return out.swapaxes(-2, -3), {
            "query": r(scale * d_scores @ key).swapaxes(-2, -3),
            "key": by_key_head(scale * _transposed(d_scores) @ query),
            "value": by_key_head(_transposed(dropped) @ d_out),
            "bias": d_scores,
            "scale": d_scores * products,
        }

    def dot_product_attention(
        self, cotangents, query, key, value, bias=0, mask=None, scale=None, **options
    ):
        visible = oracles.visibility(query.shape[-3], key.shape[-3], mask, **options)
        number = self.dropout.numbers(cotangents[0].shape[:-3])
        out, gradients = self._attend(
            *cotangents, query, key, value, bias, visible, scale, 0, number
        )
        return (out,), gradients

    def padded_attention(self, cotangents, qkv, key_mask=None, layout="BS3NH", **options):
        qkv, result = np.moveaxis(_reordered(qkv, layout, "3BSNH"), -5, 0), layout.replace("3", "")
        mask = oracles.unpack_key_mask(key_mask, qkv.shape[-3])
        d_out = _reordered(*cotangents, result, "BSNH")
        (out,), found = self.dot_product_attention((d_out,), *qkv, mask=mask, **options)
        d_qkv = np.stack([found[name] for name in ("query", "key", "value")], -5)
        return (_reordered(out, "BSNH", result),), {"qkv": _reordered(d_qkv, "3BSNH", layout)}

    def packed_attention(
        self,
        cotangents,
        qkv,
        cu_seqlens,
        layout="T3NH",
        relative_bias=None,
        scale=None,
        key_heads=None,
        **options,
    ):
        qkv = oracles.split_heads(qkv, key_heads) if key_heads else qkv
        (d_out,), separate = cotangents, isinstance(qkv, list | tuple)
        leading, (tokens, heads) = d_out.shape[:-3], d_out.shape[-3:-1]
        qkv = qkv if separate else np.moveaxis(_reordered(qkv, layout, "3TNH"), -4, 0)
        qkv = [np.broadcast_to(x, leading + x.shape[-3:]) for x in qkv]
        cu_seqlens = np.broadcast_to(cu_seqlens, leading + cu_seqlens.shape[-1:])
        table = np.zeros((heads, 1), d_out.dtype) if relative_bias is None else relative_bias
        out, *d_qkv = (np.zeros(x.shape, x.dtype) for x in (d_out, *qkv))
        d_table, reach = np.zeros((*leading, tokens, *table.shape)), table.shape[1] // 2
        for group in np.ndindex(leading):
            number = self.dropout.numbers(leading)[group]
            for begin, end in itertools.pairwise(cu_seqlens[group]):
                rows, position = (*group, slice(begin, end)), np.arange(end - begin)
                if not len(position):
                    continue
                column = np.clip(position - position[:, None], -reach, reach) + reach
                visible = oracles.visibility(len(position), len(position), **options)
                arrays = (x[rows] for x in (d_out, *qkv))
                out[rows], found = self._attend(
                    *arrays, table[:, column], visible, scale, begin, number
                )
                for gradient, name in zip(d_qkv, ("query", "key", "value"), strict=True):
                    gradient[rows] = found[name]
                if relative_bias is not None:
                    places = position[:, None], np.arange(heads)[:, None, None], column
                    np.add.at(d_table[rows], places, found["bias"].astype(np.float64))
        if key_heads:
            gradients = {"qkv": np.concatenate(d_qkv, -2)}
        elif separate:
            gradients = {f"qkv[{i}]": gradient for i, gradient in enumerate(d_qkv)}
        else:
            gradients = {"qkv": _reordered(np.stack(d_qkv, -4), "3TNH", layout)}
        return (out,), gradients | {"relative_bias": d_table}
