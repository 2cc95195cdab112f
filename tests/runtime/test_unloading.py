"""A model goes as soon as it is unloaded, and is restored from the files that were loaded."""

import gc
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import trio

import scheduler
from scheduler.formats.bundle import Bundle
from tests.simulation import fails

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
IMAGES = np.zeros((500, 8, 8), np.float32)  # So many that they run as native code.


async def save_scale(runtime, path, factor, size=1):
    scale = scheduler.Variable(np.full(size, factor, np.float32))
    await runtime.save(scheduler.function(lambda: scale.read()[0] + factor), path)


@pytest.mark.parametrize("is_traced", [False, True])
async def test_a_cycle_of_load_run_and_unload_leaves_no_garbage(runtime, no_collector, is_traced):
    async def cycle():
        model = scheduler.load(DIGITS)
        function = signature = model.signatures["serving_default"]
        if is_traced:
            function = scheduler.function(lambda images: signature(images=images))
        await runtime.run(function, images=IMAGES)
        await runtime.unload(model)
        return weakref.ref(model.definition)

    await cycle()
    gc.collect()
    assert (await cycle())() is None
    assert runtime.statistics().handles == 0
    assert is_traced or gc.collect() == 0


async def test_unloading_a_variable_frees_its_handles(runtime):
    count = scheduler.Variable(0)
    step = scheduler.function(lambda: (count.assign(count.read() + 1), count.read())[1])
    fixed = await runtime.instantiate(scheduler.function(lambda x: x + count.read()), 1)
    assert (await runtime.run(step), await fixed(1)) == (1, 2)
    await runtime.unload(count)
    assert runtime.statistics().handles == 0
    assert await runtime.run(step) == 1


async def test_a_folder_that_is_exported_again_is_not_mixed_with_the_old_graph(runtime, tmp_path):
    await save_scale(runtime, tmp_path / "model", 1)
    used, unused = (scheduler.load(tmp_path / "model").signatures["serving_default"] for _ in "ab")
    for file in (tmp_path / "model").rglob("*"):
        os.utime(file, (0, 0))  # Which changes nothing.
    assert await runtime.run(used) == {"output_0": 2}
    await save_scale(runtime, tmp_path / "model", 10)
    assert await runtime.run(used) == {"output_0": 2}
    with fails("FAILED_PRECONDITION", "since its model was loaded"):
        await runtime.run(unused)


async def test_a_large_checkpoint_is_read_on_a_thread(runtime, tmp_path, monkeypatch):
    await save_scale(runtime, tmp_path / "model", 1, size=1 << 20)
    function = scheduler.load(tmp_path / "model").signatures["serving_default"]
    is_reading, may_read, read = threading.Event(), threading.Event(), Bundle.read

    def slowly(*args):
        is_reading.set()
        assert may_read.wait(60)
        return read(*args)

    monkeypatch.setattr(Bundle, "read", slowly)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(runtime.run, function)
        await trio.to_thread.run_sync(is_reading.wait)
        nursery.cancel_scope.cancel()
    may_read.set()
    assert await runtime.run(function) == {"output_0": 2}


@pytest.mark.parametrize("kind", ["plan", "trace"])
async def test_a_picture_that_fails_to_be_saved_leaves_the_old_one(
    runtime, tmp_path, monkeypatch, kind
):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    call = await runtime.instantiate(scheduler.function(np.negative))
    with scheduler.trace() as trace:
        await call(1.0)
    (file := tmp_path / "old.svg").write_text("old")
    monkeypatch.setattr(Path, "replace", disk_full)
    with fails("RESOURCE_EXHAUSTED"):
        (call.plan if kind == "plan" else trace).save(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
