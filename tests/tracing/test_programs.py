"""Generated NumPy programs, traced and scattered over devices, against NumPy itself."""

import numpy as np
import trio
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import scheduler
from tests.graphs import CPUS
from tests.tracing.comparing import check, check_gradient, plainly

# Each makes a new value from two earlier ones, x and y, and an axis, k. On halves and small
# integers these are exact, so that no rounding can tip a comparison.
EXACT = """x + y; x - y; x * y; -x; abs(x); x // y; x % y; x * 2; x + 0.5; 3 - x; x < y; x == y
x & y; ~x; x ** 2; np.maximum(x, y); np.where(x > 0, x, y); np.clip(x, -1, 2); np.round(x)
np.sign(x); x.astype(np.float32); x.astype(bool); np.sum(x, k); np.max(x, k); np.argmin(x, k)
np.any(x); np.cumsum(x, k); np.count_nonzero(x, k); np.median(x, k); np.sort(x, k)
np.argsort(x, k, stable=True)
x[k]; x[::-1]; x[..., None]; x[1:, k]; x[[k, 0]]; x[x > 0].sum(); x[..., y]; x.T; x.ravel()
np.roll(x, 1, k); np.diff(x, axis=k); np.concatenate([x, y], k); np.stack([x, y], k); np.tril(x)
np.repeat(x, 2, k); np.pad(x, 1); np.outer(x, y); np.take(x, y); np.zeros_like(x) + y
scheduler.cond(np.any(y), lambda x: x, np.zeros_like, x)
scheduler.while_loop(lambda s: s[0] < k + 2, lambda s: (s[0] + 1, s[1] + x), (0, x + x))[1]"""

SMOOTH = """x + y; x - y; x * y; x / (2 + y * y); np.tanh(x); np.sin(x); np.exp(-x * x); x ** 3 / 4
np.sqrt(1 + x * x); np.logaddexp(x, y); abs(x + 9); np.sum(x, k); np.mean(x * y, k); np.var(x, k)
np.prod(np.cos(x), k); np.cumsum(x, k); np.linalg.norm(x + 9); x[k]; x[::-1]; x[[k, 0, 0]]; x.T
x[..., None]; x.ravel(); np.concatenate([x, y], k); np.stack([x, y], k); x @ y; x @ y.T
np.einsum("...i,...i", x, y); np.tensordot(x, y, 0).sum(0); np.roll(x, 1, k); np.pad(x, 1, "wrap")
scheduler.cond(np.sum(y) > 0.123, np.sin, lambda x: x * np.sum(y), x)
scheduler.while_loop(lambda s: s[0] < k + 2, lambda s: (s[0] + 1, np.sin(s[1]) * x), (0, x))[1]"""

# Statements that write in place, or make views. Each is NumPy's answer or a refusal.
WRITING = [
    *(f"z = {view}" for view in "x x[k] x[1:] x[::-1] x.T x[None] x[[0]] x+y x.sum(k)".split()),
    *("z = x.copy()", "z = x.reshape(-1)", "z = np.flip(x, k)", "z = np.split(x, [1])[k]"),
    *("z = x; z += 1", "z = x; z *= y", "z = np.negative(y, out=x)", "x.sort(k); z = x"),
    *("x[k] = 7; z = y", "x[k] += y; z = x", "x[x > 2] = -1; z = x", "x[[0, 0]] += 1; z = y"),
]

NAMES = {"np": np, "scheduler": scheduler}
SHAPES = st.sampled_from([(), (1,), (3,), (3,), (2, 3), (2, 3), (3, 3), (2, 1), (2, 2, 3), (0, 3)])


def statements(expressions):
    return [f"z = {text}" for line in expressions.splitlines() for text in line.split("; ")]


def run_step(statement, x, y, k):
    names = {**NAMES, "x": x, "y": y, "k": k}
    exec(statement, names)
    return names["z"]


def run_program(steps, *values):
    values = list(values)
    for statement, x, y, k, device in steps:
        with scheduler.device(CPUS[device]):
            values.append(run_step(statement, values[x], values[y], k))
    return values


@st.composite
def programs(draw, choices, arguments):
    """Steps that NumPy can run on the arguments, on arrays that stay small."""
    args, steps = draw(arguments), []
    for _ in range(draw(st.integers(4, 16))):
        earlier = st.integers(0, len(args) + len(steps) - 1).map(lambda back: -1 - back)
        parts = (st.sampled_from(choices), earlier, earlier, st.integers(-1, 1), st.integers(0, 2))
        step = draw(st.tuples(*parts))
        try:
            value = plainly(lambda *xs, s=step: run_program([*steps, s], *xs), *args)[-1]
        except (ValueError, TypeError, IndexError):
            continue
        if np.size(value) <= 100 and not np.any(np.abs(np.nan_to_num(value * 1.0)) > 30):
            steps.append(step)
    return steps, args


def small_arrays(dtype):
    kind = np.dtype(dtype).kind
    numbers = {"b": [False, True], "u": [0, 1, 2], "i": [-2, -1, 0, 1, 2]}
    elements = st.sampled_from(numbers.get(kind, [-1.5, -1.0, 0.0, 0.5, 1.0, 2.5]))
    return arrays.arrays(dtype, SHAPES, elements=elements, fill=st.nothing())


def on_three_devices(test, *args, **options):
    async def main():
        async with scheduler.open_runtime(CPUS) as runtime:
            await test(runtime, *args, **options)

    trio.run(main)


def scattering(seed):
    rng = np.random.default_rng(seed)
    return lambda node: CPUS[rng.integers(3)]


MIXED = st.lists(
    st.sampled_from("bool uint8 int8 int32 int64 float32 float64".split()).flatmap(small_arrays),
    min_size=2,
    max_size=3,
)
FLOATS = st.lists(
    st.tuples(SHAPES, st.integers(0, 99)).map(
        lambda drawn: np.random.default_rng(drawn[1]).uniform(-1, 1, drawn[0])
    ),
    min_size=2,
    max_size=2,
)
PLACEMENTS = st.none() | st.integers(0, 99).map(scattering)


@settings(max_examples=settings().max_examples * 2)
@given(programs(statements(EXACT), MIXED), PLACEMENTS)
def test_programs_agree_with_numpy(program, placement):
    steps, args = program
    on_three_devices(
        check, lambda *xs: run_program(steps, *xs), *args, placement=placement, zero_signs=False
    )


@given(programs(statements(SMOOTH), FLOATS), PLACEMENTS)
def test_gradients_agree_with_finite_differences(program, placement):
    steps, args = program

    def loss(*xs):
        return sum(np.sum(np.sin(value)) for value in run_program(steps, *xs))

    assume(np.isfinite(plainly(loss, *args)))
    on_three_devices(check_gradient, loss, *args, argnums=(0, 1), placement=placement)


INTEGERS = st.lists(small_arrays("int64").filter(np.ndim), min_size=2, max_size=2)


@settings(max_examples=settings().max_examples * 2)
@given(programs(WRITING, INTEGERS))
def test_writes_agree_with_numpy_or_are_refused(program):
    steps, args = program
    try:
        on_three_devices(check, lambda *xs: (xs, run_program(steps, *xs)), *args)
    except scheduler.Error as error:
        assert "may share memory" in error.message
        assume(False)
