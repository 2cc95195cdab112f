"""Real TensorFlow opens what we write. TRIOFLOW_TENSORFLOW_PYTHON names a Python that has it."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import scheduler
from devices.dtypes import INT32
from tests.export.samples import X, counter, three_stages, training_step, word_counter
from tests.graphs import CPUS, Graph

PYTHON = os.environ.get("TRIOFLOW_TENSORFLOW_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="TRIOFLOW_TENSORFLOW_PYTHON is not set")

DTYPES = "bool int8 int32 int64 uint8 uint16 uint64 float16 float32 float64".split()
ROWS = np.array([2, 0, 2])


def numpy_tour(x, y):
    changed = x.copy()
    changed[ROWS[:2], 1:] = y[:2, :2]
    changed[0] += y[0]
    results = [x + y, x * y, x @ y, x**y, x // y, x % y, abs(x), np.sqrt(x), x < y, changed]
    results += [x.sum(0), x.max(), x.argmin(1), x.mean(), x.std(0), np.cumsum(x), np.sort(x)]
    results += [np.tile(x, 2), np.pad(x, 1), np.where(x > y, x, y), np.clip(x, 1, 3), x[::-1, ROWS]]
    results += [x[x != y], np.einsum("ij,kj", x, y), np.linalg.norm(x), np.concatenate([x, y.T])]
    return {f"result_{number}": result for number, result in enumerate(results)}


def tour(dtype):
    x, y = np.random.default_rng(0).uniform(0, 4, (2, 3, 3)).astype(dtype)
    return scheduler.function(numpy_tour), [{"x": x, "y": y}]


def spectra_and_factors(x, y):
    """Each result is the same whichever signs a factorization gives its vectors."""
    z, gram = x + 1j * y, x.T @ x
    (u, s, vh), (e, v), (q, r) = np.linalg.svd(z, False), np.linalg.eigh(gram), np.linalg.qr(x)
    slope = scheduler.grad(lambda x: np.linalg.svd(x).Vh[0, 0] ** 2 + np.linalg.qr(x).R[1, 1] ** 2)
    results = [np.fft.fft(x, 7, 0, "ortho"), np.fft.ifft2(z), np.fft.rfftn(x), np.fft.irfft(z, 5)]
    results += [np.fft.irfft2(z), np.fft.hfft(z), np.fft.fftshift(x), np.fft.rfft(x[x > 0], 8)]
    results += [u * s @ vh, s, v * e @ v.T, np.linalg.eigvalsh(gram, "U"), q @ r, slope(x)]
    results += [np.linalg.pinv(z), *np.linalg.lstsq(x, y), np.linalg.svdvals(x)]
    results += [np.argpartition(-x, 1)[:, :1], np.convolve(x[0], y[0]), np.repeat(x, 2, 0)]
    parts = (part for result in results for part in (result.real, result.imag))
    # TensorFlow's answers are compared relative to their size, so none may be near zero.
    return {f"result_{number}": part + 100 for number, part in enumerate(parts)}


def factors(dtype):
    x, y = np.random.default_rng(0).standard_normal((2, 6, 4)).astype(dtype)
    return scheduler.function(spectra_and_factors), [{"x": x, "y": y}]


def second_derivative():
    def power(x):
        def multiply(state):
            return state[0] + 1, scheduler.cond(state[0] > 0, np.multiply, np.add, state[1], x)

        return np.sum(scheduler.while_loop(lambda state: state[0] < 3, multiply, (0, x))[1])

    second = scheduler.grad(lambda x: scheduler.grad(power)(x).sum())
    return scheduler.function(lambda x: {"y": second(x)}), [{"x": X}]


def unused_updates():
    """No result needs the updates, and a loop's iterations must not overlap."""
    total, weights = scheduler.Variable(1), np.arange(1 << 18, dtype=np.float64)

    @scheduler.function
    def accumulate(n):
        def step(i):
            total.assign((total.read() * 3 + i) % 1009)
            return i + 1

        before = total.read()
        total.assign(total.read() + scheduler.while_loop(lambda i: i < n, step, 0))
        return {"before": before, "weight": weights[before]}

    return accumulate, [{"n": np.int64(50)}] * 3


def two_models():
    first, second = counter(10), counter(200, reference=True)

    @scheduler.function
    def FFT(step):  # Also the name of an op.
        later = scheduler.cond(step > 0, lambda: second(step=step)["total"], lambda: step)
        return {"first": first(step=step)["total"], "second": later}

    return FFT, [{"step": np.float32(step)} for step in (1, 0, 2)]


def old_loop():
    g = Graph()
    n = g.placeholder("n", INT32, shape=(), device="/job:ps")

    @g.function(INT32, noinline=True)
    def add_two(f, i):
        return f.Add(i, 2)

    def body(i, n):
        return g.op(add_two, i, device="/job:a/gpu:0")

    (i,) = g.frame_loop(g.Less, body, [g.const(0)], [n])
    g.signature("loop", {"n": n, "same/n": n}, {"i": i})
    return g.model().signatures["loop"], [{"n": np.int32(5), "same/n": np.int32(5)}]


def strings():
    text = scheduler.Variable(np.array([b"a\0", b""], object))

    @scheduler.function
    def append(suffix):
        text.assign(text.read() + suffix)
        return {"text": text.read()}

    return append, [{"suffix": np.array([b"\xff", b"b"], object)}] * 2


CASES = {
    **{dtype: lambda dtype=dtype: tour(dtype) for dtype in DTYPES},
    **{f"factors_{d}": lambda dtype=d: factors(dtype) for d in ("float32", "float64")},
    "training": lambda: (training_step(), [{"x": X, "times": np.int64(n)} for n in (2, 0, 3)]),
    "tables": lambda: (word_counter(""), [{"word": word} for word in (b"a", b"c", b"a")]),
    "reference": lambda: (counter(1, reference=True), [{"step": np.float32(2)}] * 2),
    **{case.__name__: case for case in (second_derivative, unused_updates, two_models)},
    **{case.__name__: case for case in (old_loop, strings)},
}


def save_several(folder):
    """Signatures that share a variable and a large constant, and a save with no signature."""
    total, spare = scheduler.Variable(np.float32(1), name="_总 计"), scheduler.Variable(np.int64(7))
    table = np.arange(1 << 18, dtype=np.float64)
    add = scheduler.function(lambda x: total.assign(total.read() + x))
    look_up = scheduler.function(lambda i: {"y": table[i] * total.read()})
    signatures = {"save/add": (add, np.float32(0)), "look up": (look_up, np.int64(0))}
    with scheduler.open_blocking_runtime() as runtime:
        runtime.assign(total, 2)
        runtime.save({**signatures, "spare": spare}, folder / "signatures")
        runtime.save({"total": total, "optimizer": [spare]}, folder / "variables")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Ours by case, and TensorFlow's by case and loader. It is slow to start, so it runs once."""
    folder, ours = tmp_path_factory.mktemp("tensorflow"), {}
    with scheduler.open_blocking_runtime(CPUS) as runtime:
        for name, case in CASES.items():
            function, calls = case()
            runtime.run(function, **calls[0])
            runtime.save(function, folder / name, **calls[0])
            ours[name] = [runtime.run(function, **inputs) for inputs in calls]
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(calls))
            data = scheduler.partition(
                function, CPUS, *calls[0].values(), placement=lambda node: CPUS[len(node.name) % 3]
            )
            (folder / f"{name}.pb").write_bytes(data)
    stages = scheduler.partition(three_stages().subgraph(["x"], ["c"]), CPUS)
    (folder / "stages.pb").write_bytes(stages)
    save_several(folder / "several")
    script = Path(__file__).with_name("in_tensorflow.py")
    subprocess.run([PYTHON, script, folder], check=True, timeout=600)
    return ours | pickle.loads((folder / "outcomes").read_bytes())


@pytest.mark.parametrize("loader", ["eagerly", "in_a_session"])
@pytest.mark.parametrize("case", CASES)
def test_tensorflow_gives_our_answers(outcomes, case, loader):
    theirs = outcomes[case, loader]
    assert isinstance(theirs, list), theirs
    for got, wanted in zip(theirs, outcomes[case], strict=True):
        assert got.keys() == wanted.keys()
        for key, value in wanted.items():
            if value.dtype.kind == "f":
                tolerance = 10 * np.finfo(value.dtype).resolution
                np.testing.assert_allclose(got[key], value, tolerance, err_msg=key, strict=True)
            else:
                np.testing.assert_array_equal(got[key], value, err_msg=key, strict=True)


def test_tensorflow_shares_variables_among_signatures(outcomes):
    assert outcomes["signatures"] == {"eagerly": [6, 15], "in_a_session": [6, 15]}


def test_tensorflow_opens_a_save_of_variables_alone(outcomes):
    assert outcomes["variables"] == [2, 7]


@pytest.mark.parametrize("case", [*CASES, "stages"])
def test_tensorflow_imports_the_partitioned_form(outcomes, case):
    names = outcomes[case, "import"]
    assert isinstance(names, list), names
    assert case != "stages" or {"x", "c"} < set(names)
