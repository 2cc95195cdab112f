"""What users see of the package: its names, their docstrings and their types."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import devices
import scheduler

ROOT = Path(__file__).parents[2]
FUNCTION_RUNTIME = {"device", "instantiate", "map", "run", "stream"}
STATE = {"assign", "read", "restore", "save", "unload"}
RUNTIME = FUNCTION_RUNTIME | STATE | {"devices", "on", "statistics"}
INSTANCE = {"fallbacks", "handle", "plan", "release", "source", "specialized_sources"}
INSTANCE |= {"map", "stream", "why_not_batched"}

negate = scheduler.function(lambda x: -x)


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())])
def test_an_async_runtime_shows_only_public_names(run):
    async def main():
        async with scheduler.open_runtime() as runtime:
            return runtime, runtime.on("CPU:0"), await runtime.instantiate(negate)

    made = run(main)
    assert [*map(type, made)] == [scheduler.Runtime, scheduler.FunctionRuntime, scheduler.Instance]
    assert [*map(public, made)] == [RUNTIME, FUNCTION_RUNTIME, INSTANCE]


def test_a_blocking_runtime_has_the_same_names_and_parameters():
    with scheduler.open_blocking_runtime() as runtime:
        made = runtime, runtime.on(None), runtime.instantiate(negate)
    assert [*map(public, made)] == [RUNTIME, FUNCTION_RUNTIME, INSTANCE]
    assert type(runtime) is scheduler.BlockingRuntime
    for name in ("instantiate", "on", "run", *STATE):
        methods = (getattr(cls, name) for cls in (scheduler.BlockingRuntime, scheduler.Runtime))
        blocking, awaited = (inspect.signature(method).parameters for method in methods)
        assert blocking == awaited


@pytest.mark.parametrize("module", [scheduler, devices, scheduler.serving, scheduler.testing])
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


@pytest.mark.parametrize("kind", ["Runtime", "Instance", "BlockingRuntime", "BlockingInstance"])
def test_every_method_of_a_runtime_has_a_docstring(kind):
    cls = getattr(scheduler, kind)
    assert [name for name in public(cls) if not getattr(cls, name).__doc__] == []


def test_the_version_is_the_changelogs_latest():
    assert (ROOT / "CHANGELOG.md").read_text().split("## ")[1].split()[0] == scheduler.__version__


@pytest.mark.parametrize("file", ["devices.py", "rendezvous.py", "devices/__init__.py"])
def test_a_file_of_the_users_that_hides_a_package_is_named(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("SPEAKERS = []")
    script = f"import sys; sys.path.insert(1, {str(ROOT)!r}); import scheduler"
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    last = ran.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and str(tmp_path / file) in last and "Rename" in last


PROGRAM = """
import numpy as np
from numpy.typing import NDArray

import scheduler

Array = NDArray[np.float32]
x: Array = np.ones(2, np.float32)

@scheduler.function
def scale(x: Array, by: float) -> Array:
    return x * np.float32(by)

class Model:
    @scheduler.function
    def predict(self, x: Array) -> tuple[Array, Array]:
        return x, x

async def main() -> None:
    async with scheduler.open_runtime() as runtime:
        y: Array = await runtime.run(scale, x, by=2.0)
        y, _ = await runtime.on("CPU:0").run(Model().predict, x)
        await runtime.run(scheduler.load("model").signatures["serving_default"], images=x)
        call = await runtime.instantiate(scale, jit=False)
        y = await call(x, 2.0)
        await runtime.run(scale, x, "twice")  # Wrong.
        await call(x)  # Wrong.
        text: str = await call(x, 2.0)  # Wrong.
        await runtime.instanciate(scale)  # Wrong.
        w = scheduler.Variable(x, name="w")
        await runtime.assign({"layers": [w]}, {"layers": [(await runtime.read(w)) * 2]})
        y = (await runtime.read(scheduler.load("model").variables))["kernel"]
        await runtime.save({"scale": (scale, x, 2.0), "more": Model().predict, "w": w}, "model")
        await runtime.restore("model", [w], allow_extra=True)
        (_, y), _ = await runtime.run(scheduler.value_and_grad(Model().predict, has_aux=True), x)
        await runtime.restore(w, "model")  # Wrong.
        await runtime.read(1.0)  # Wrong.
        text = await runtime.read(w)  # Wrong.

with scheduler.open_blocking_runtime() as blocking:
    z: Array = blocking.instantiate(scale)(x, 2.0)
    blocking.run(Model().predict, x, x)  # Wrong.
    name: str = blocking.run(scale, x, 2.0)  # Wrong.
    blocking.statistic()  # Wrong.
"""


def test_a_type_checker_finds_wrong_calls_and_no_others(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setattr("sys.setrecursionlimit", lambda _: None)  # Later tests go by the limit.
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(ROOT)
    report = mypy.run(["--follow-imports=silent", str(program)])[0].splitlines()
    found = {int(line.split(":")[1]) for line in report if ": error:" in line}
    assert found == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# Wrong" in line}
