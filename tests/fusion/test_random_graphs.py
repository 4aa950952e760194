"""Random graphs of ops, views and XLA's equations give the same through their custom calls."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from support import places
from support.harness import F32, int32, normal
from support.places import real_rows, with_gradients

# Square, so that any array may serve as a weight too.
SIZE, NODES = 8, 9


def attention(x, y, z, offsets):
    qkv = jnp.stack([x, y, z], 1).reshape(SIZE, 3, 2, -1)
    return fb.packed_attention(qkv, offsets).reshape(x.shape)


def halves(x, y, weight):
    first, second = jnp.split(x, 2)
    return jnp.concatenate([fb.linear(second, weight), fb.linear(first, y / 3)])


def counted_block(x, p, count):
    inner = fb.linear(x, p[0], activation="silu", token_count=count)
    return real_rows(fb.linear(inner, p[1], residual=x, token_count=count), count)


# Each takes three earlier arrays, two parameters and the offsets.
NODE_KINDS = [
    lambda x, y, z, p, n: fb.linear(x, p[0]),
    lambda x, y, z, p, n: fb.linear(x, p[0], p[1][0], activation="gelu"),
    lambda x, y, z, p, n: fb.linear(x, p[0], residual=y),
    lambda x, y, z, p, n: fb.linear(x, p[0], z[1], residual=y, norm=(1 + p[1][0], p[1][1])),
    lambda x, y, z, p, n: fb.linear(x, jnp.tanh(y) / 3),
    lambda x, y, z, p, n: fb.layer_norm(x, 1 + p[0][0], z[3], residual=y),
    lambda x, y, z, p, n: real_rows(fb.linear(x, p[0], token_count=n[1]), n[1]),
    lambda x, y, z, p, n: counted_block(x, p, n[-1]),
    lambda x, y, z, p, n: attention(x, y, z, n),
    lambda x, y, z, p, n: halves(x, y, p[0]),
    lambda x, y, z, p, n: jnp.stack([x, y]).reshape(-1, SIZE)[3 : 3 + SIZE],
    lambda x, y, z, p, n: x.T,
    lambda x, y, z, p, n: jnp.sin(x) + y,
]


def random_graph(seed):
    def function(x, stack, offsets):
        rng, arrays, parameters = np.random.default_rng(seed), [x], jnp.unstack(stack)
        for kind in rng.integers(len(NODE_KINDS), size=NODES):
            # Mostly recent ones, so that there are chains as well as forks.
            operands = [arrays[-min(back, len(arrays))] for back in rng.geometric(0.5, 3)]
            own = [parameters[i] for i in rng.integers(len(parameters), size=2)]
            arrays.append(NODE_KINDS[kind](*operands, own, offsets))
        return [arrays[-1], *(arrays[i] for i in rng.integers(len(arrays), size=2))]

    return function


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients(seed):
    def everything(function):
        return lambda *args: (function(*args), with_gradients(function)(*args))

    function = random_graph(seed)
    arguments = normal(0, (SIZE, SIZE), F32), places.weight(1, 6, shape=(SIZE, SIZE))
    pair = map(everything, (fb.fuse(function), function))
    places.STAND_IN.check(*pair, *arguments, int32([0, 2, 6]))
