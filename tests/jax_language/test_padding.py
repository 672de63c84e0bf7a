"""A padded batch against the batch itself, in values and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shorthand import needs_jax

pytestmark = needs_jax
padding = pytest.importorskip("fedcore.jax.training.padding")
WIDTH, KEY = 6, jax.random.key(0)


def recurrent(x):
    step = lambda h, column: (h := jnp.tanh(h + column[:, None]), h.sum(1))  # noqa: E731
    last, all_steps = jax.lax.scan(step, x, x.T)
    return last + all_steps.T


def convolved(x):
    images = jax.lax.conv(x.reshape(-1, 1, 2, 2), jnp.ones((1, 1, 2, 2)), (1, 1), "SAME")
    window = (1, 1, 2, 1)
    return jax.lax.reduce_window(images, -np.inf, jax.lax.max, window, (1,) * 4, "SAME").reshape(
        -1, 4
    )


def attention(x):
    scores = jax.nn.softmax(jnp.einsum("bi,bj->bij", x, x))
    return jnp.einsum("bij,bj->bi", scores, x)


# Each takes and gives four numbers for each example.
PADDED = {
    "relu": jax.nn.relu,
    "normalised": lambda x: (x + 3) / jnp.linalg.norm(x + 3, axis=1, keepdims=True),
    "standardised": lambda x: (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1),
    "unbiased": lambda x: x * x.var(ddof=1),
    "by the length": lambda x: x / len(x) + len(x) ** 0.5,
    "largest": lambda x: x - x.max(0) + x.min(),
    "softmax of rows": lambda x: jax.nn.softmax(x, 0),
    "covariance": lambda x: x @ (x.T @ x) / 9,
    "merged": lambda x: (y := x.reshape(-1, 2), (y - y.mean(0)).reshape(-1, 4))[1],
    "dropout": lambda x: x * jax.random.bernoulli(KEY, 0.7, x.shape),
    "embedded": lambda x: x + jnp.arange(8.0).reshape(2, 4)[(x[:, 0] > 0).astype(int)],
    "taken": lambda x: jnp.take_along_axis(x, x.argsort(1), 1),
    "columns": lambda x: jnp.pad(jnp.concatenate([x[:, 2:], x[:, :1]], 1), ((0, 0), (1, 0))),
    "summed along": lambda x: jnp.cumsum(x[:, ::-1], 1),
    "recomputed": lambda x: jax.checkpoint(lambda y: jnp.sin(y))(x),
    "picked": lambda x: x * x[jnp.arange(len(x)), x.argmax(1)][:, None],
    "next row": lambda x: x + x[jnp.arange(len(x)) + 1],
    "filled": lambda x: x + x.at[jnp.arange(len(x)) + 1].get(mode="fill", fill_value=1),
    "tiled": lambda x: jnp.tile(x[:, :2], (1, 2)),
    "overwritten": lambda x: x.at[:, 1].set(x[:, 0] * 2),
    "by example": jax.vmap(lambda row: row.at[row.argmin()].add(row[row.argmax()])),
    "recurrent": recurrent,
    "convolved": convolved,
    "attention": attention,
}
REFUSED = {
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "sorted": lambda x: jnp.sort(x, 0),
    "running sum": lambda x: jnp.cumsum(x, 0),
    "pairs": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "one row changed": lambda x: x.at[-1].set(0.0),
    "tiled": lambda x: jnp.tile(x, (2, 1)).reshape(-1, 2, 4).sum(1),
    "last": lambda x: x + x[-1],
    "median": lambda x: x - jnp.median(x, 0),
    "product": lambda x: x * x.prod(0),
    "scrambled": lambda x: x.T.reshape(-1, 4),
    "shifted": lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "by place": lambda x: x + np.linspace(0, 1, len(x), dtype=np.float32)[:, None],
    "scanned": lambda x: jax.lax.scan(lambda h, row: (h + row, h), jnp.zeros(4), x, reverse=True)[
        1
    ],
    "mean in a loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y - y.mean(0) / 2, x),
    "noise across": lambda x: x + jax.random.normal(KEY, x.shape[::-1]).T,
    "other keys": lambda x: x + jax.random.normal(jax.random.key(0, impl="rbg"), x.shape),
    "branch": lambda x: x if len(x) == WIDTH else -x,
    "effect": lambda x: jax.debug.callback(lambda y: None, x) or x,
}


def traced(function, size):
    return jax.make_jaxpr(function)(np.ones(4, np.float32), np.ones((size, 4), np.float32))


def check(layers, sizes):
    def model(w, x):
        for layer in layers:
            x = layer(x * w)
        return x

    padded = padding.Padded(traced(model, WIDTH), traced(model, WIDTH - 1), WIDTH)
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal(4, np.float32), rng.standard_normal((WIDTH, 4), np.float32)
    assert all(padded.admit(traced(model, size), size) for size in sizes)

    @jax.jit
    @jax.value_and_grad
    def found(w, size):
        is_real = np.arange(WIDTH)[:, None] < size
        (y,) = padded.call(
            list(map(jnp.asarray, padded.constants)), size, w, jnp.where(is_real, x, x[:1])
        )
        return jnp.where(is_real, jnp.sin(y), 0).sum()

    for size in sizes:
        wanted = jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(model(w, x)).sum()))(w, x[:size])
        for a, b in zip(found(w, size), wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", np.random.default_rng(0).permutation(list(PADDED)).reshape(-1, 3).tolist(), ids=str
)
def test_padding_changes_nothing(names):
    check([PADDED[name] for name in names], [2, 5])


@pytest.mark.parametrize("name", REFUSED)
def test_what_padding_might_change_is_refused(name):
    def model(w, x):
        return REFUSED[name](x * w)

    with pytest.raises(padding.MixedError):
        padding.Padded(traced(model, WIDTH), traced(model, WIDTH - 1), WIDTH)


def test_each_size_is_compared():
    def model(w, x):
        return x * w if len(x) > 2 else jnp.tanh(x * w)

    padded = padding.Padded(traced(model, WIDTH), traced(model, WIDTH - 1), WIDTH)
    assert [padded.admit(traced(model, size), size) for size in (2, 3)] == [False, True]
