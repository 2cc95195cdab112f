import pytest

from scheduler.tracing import function


@pytest.fixture
def traces(monkeypatch):
    """The name of the function, for each time that one is traced."""
    names, trace = [], function.trace_call
    monkeypatch.setattr(function, "trace_call", lambda s: names.append(s.name) or trace(s))
    return names
