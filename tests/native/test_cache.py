import ctypes
import os

import pytest

from scheduler.compiler.native.codegen import cache, machine
from scheduler.compiler.native.codegen.ir import IrFunction


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIOFLOW_CACHE", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    """Whether loading a function, as a new process would, has to compile it."""
    texts, compile_ = [], machine._compile
    monkeypatch.setattr(machine, "_compile", lambda text: texts.append(text) or compile_(text))

    def load(number):
        texts.clear()
        monkeypatch.setattr(machine, "_addresses", {})
        code = IrFunction()
        code.return_(number)
        (address,) = machine.load([code])
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == number
        return bool(texts)

    return load


def test_code_is_compiled_once_into_a_private_folder(folder, compiles):
    assert [compiles(1), compiles(1), compiles(2)] == [True, False, True]
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0, 0]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(folder, compiles, damage):
    compiles(3)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(3), compiles(3)] == [True, False]


def test_an_entry_under_anothers_name_is_a_miss(folder):
    cache.write("one", b"code")
    (folder / "one").rename(folder / "other")
    assert cache.read("other") is None


def test_another_compiler_or_cpu_misses(folder, compiles, monkeypatch):
    compiles(4)
    monkeypatch.setattr(machine, "_COMPILER", "another")
    assert compiles(4)


def test_a_folder_that_cannot_be_made_or_trusted_is_not_used(folder, compiles):
    folder.write_text("in the way")
    assert [compiles(5), compiles(5)] == [True, True]
    folder.unlink()
    compiles(5)
    folder.chmod(0o777)
    assert compiles(5)


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    cache.read("a")
    cache.trim()
    assert sorted(path.name for path in folder.iterdir()) == ["a", "c"]
