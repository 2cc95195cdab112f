"""Writes give NumPy's answer, through aliases and views, or are refused."""

import numpy as np
import pytest

import scheduler
from tests.tracing.comparing import check, check_gradient

NUMPYS_ANSWER = [
    "y = x; x += 1",
    "y = x + 0; x *= y; y -= 1",
    "y = x.astype(np.float32); y += x; y **= 2",
    "y = x.astype(int); y += 0.5",
    "y = x[0]; y += x",
    "y = x.sum(); z = y; y += 1; x = z",
    "y = x[0, 0]; x += 1",
    "y = x[0]; x += 1",
    "y = x[1:, ::-2]; y *= 2",
    "y = x.T[1]; y[...] = 0; y = x.T",
    "y = x[0]; x.T[0] = -1",
    "y = x[[0, 1]]; y += 1",
    "y = np.split(x, 2, 1)[1]; y -= 5",
    "y = np.rot90(x); y[0] = 9",
    "y = x.diagonal(); x += 1",
    "y = x.diagonal(); y += 1",
    "y = np.broadcast_to(x, (2, 3, 4)); y[0] = 1",
    "y = x.astype(float, copy=False); y += 1",
    "y = x.astype(float); y += 1",
    "y = (+x).reshape(-1); y[::5] = 0",
    "y = x.flatten(); y += 1",
    "y = np.unstack(x[0])[1]; y += 1",
    "y = x + 1j; z = y.imag; z += x",
    "y = None; x[1:] += x[:-1]",
    "y = None; x[0][1] = 5; x[k] += 1; x[k, k] -= 1; x[:k] = 2",
    "y = None; x[0], x[1] = x[1], x[0]",
    "y = None; x[x > 5] = 0; x[x < 2] += x[x < 2] * 3",
    "y = None; x[x[:, 0] > 1] = x[0] * 2; x[:, x[0] > 1] = 0",
    "y = None; x[[0, 2, 0], 1:] = x[:, :3] * 2; x[[0, 0]] += 1",
    "y = x[None] * x[:, None]; y[[0, 1], :, [2, -1]] = x[:2, :3]; y[:, k, [0]] = -x[:, :1]",
    "y = None; x[[k, 9]] = 1",
    "y = None; x[0] = x[None, None, 1]",
    "y = None; x[0] = x",
    "y = x.astype(np.int8); y[0] = 2.7; y[1] = x[2] / 2",
    "y = np.add(x, 1, out=x); y *= 2",
    "y = np.zeros_like(x); np.divide(1, x, out=y, where=x > 3)",
    "y = np.zeros(4, like=x); np.sum(x, 0, out=y)",
    "y = x[:, :3]; y @= y.T.copy()",
    "y = x[0]; np.add.at(y, [0, 0, k], 1.5); np.subtract.at(x, (k, slice(2)), y[:2])",
    "y = x[:, ::-1]; y.sort(); x[0].fill(k)",
    "y = None; np.copyto(x, 1, where=x > 8); np.fill_diagonal(x, [5, 6])",
    "y = None; np.put_along_axis(x, x.argmax(1, keepdims=True), -1, 1)",
    "y = []\nfor row in x: row += k",
]


def as_function(statements):
    def function(x, k):
        names = {"np": np, "scheduler": scheduler, "x": x, "k": k}
        exec(statements, names)
        return x, names["x"], names["y"]

    return function


@pytest.mark.parametrize("statements", NUMPYS_ANSWER)
async def test_numpys_answer(runtime, statements):
    await check(runtime, as_function(statements), np.arange(12.0).reshape(3, 4), 1)


@pytest.mark.parametrize(
    ("statements", "advice"),
    [
        ("y = x.reshape(-1); y += 1", r"\.copy\(\)"),
        ("y = x.ravel(); x[0] = 1", r"\.copy\(\)"),
        ("y = np.einsum('ij->ji', x); x += 1", r"\.copy\(\)"),
        ("y = np.zeros(4); y += x[0]", r"total = total \+ x"),
        ("y = np.zeros(4); y[0] = x[0, 0]", "like=x"),
        ("y = np.zeros(4); y[:] = x[0]", "like=x"),
        ("y = np.asarray(np.zeros(4), like=x); y += 1", r"np\.array\(a, like=x\)"),
        ("y = scheduler.cond(k, lambda: x.fill(0), lambda: None)", "return its new value"),
    ],
)
async def test_refusals(runtime, statements, advice):
    with pytest.raises(scheduler.Error, match=advice):
        await runtime.run(scheduler.function(as_function(statements)), np.ones((3, 4)), 1)


async def test_a_write_to_an_argument_that_another_shares_is_refused(runtime):
    @scheduler.function
    def bump(x, y):
        x += 1
        return x, y

    x = np.zeros(4)
    assert not (await runtime.run(bump, x[:2], x[2:]))[1].any()
    with pytest.raises(scheduler.Error, match="shares memory with 'y'"):
        await runtime.run(bump, x[:2], x[1:3])


async def test_a_view_catches_up_inside_a_branch(runtime):
    def function(x):
        row = x[0]
        x += 1
        return scheduler.cond(x[0, 0] > 0, lambda: row * 2, lambda: -row), row, x

    await check(runtime, function, np.ones((2, 2)))


async def test_gradients_pass_through_writes(runtime):
    def loss(x, i):
        y = np.sin(x)
        y[0] *= x[1]
        y.T[1] = x[:, 0] ** 2
        y[i] = x * 3  # A row is named twice, and only the last write counts.
        y[y > 2] = 0
        np.add.at(y, i, x * x)
        return (y * np.arange(9).reshape(3, 3)).sum()

    x = np.random.default_rng(0).uniform(0, 1, (3, 3))
    await check_gradient(runtime, loss, x, np.array([2, 1, -1]))
