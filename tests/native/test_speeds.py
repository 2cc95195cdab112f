"""Automatic placement weighs native kernels by what this machine was measured to do."""

import pytest

from scheduler.compiler.native import speeds


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIOFLOW_CACHE", str(tmp_path))
    speeds._speeds.cache_clear()
    yield
    speeds._speeds.cache_clear()


def test_a_later_process_gets_the_first_ones_figures(own_cache, monkeypatch):
    first = speeds._speeds()
    assert min(first.element, first.multiply_add, first.depthwise_multiply_add) > 0
    speeds._speeds.cache_clear()
    monkeypatch.setattr(speeds, "measure", pytest.fail)
    assert speeds._speeds() == first


def test_the_figures_follow_the_measurements(own_cache, monkeypatch):
    monkeypatch.setattr(speeds, "measure", lambda: [2.0, 10.0, 3.0, 4.0])
    found = speeds._speeds()
    assert (found.element, found.multiply_add, found.depthwise_multiply_add) == (1, 3, 4)
    assert found.slower["Tanh"] == pytest.approx(5)
