"""Trioflow: run dataflow functions across devices from async Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from scheduler import neighbours  # It must come first, to explain an import that would fail.

neighbours.require_own("devices", "rendezvous")

# ruff: noqa: E402
from devices.errors import Code, Error
from scheduler.api.blocking import BlockingFunctionRuntime, BlockingRuntime
from scheduler.api.instance import BlockingInstance, Instance
from scheduler.api.opening import open_blocking_runtime, open_runtime
from scheduler.api.runtime import FunctionRuntime, Runtime
from scheduler.api.streams import BlockingStream, EndOfStream, Stream
from scheduler.batching.settings import Batching
from scheduler.functions.function import Function
from scheduler.functions.model import Model, load
from scheduler.functions.values import OBJECT, Spec
from scheduler.functions.variable import ModelVariable

__version__ = "0.4.0"

# Most programs use few of these, and so need not wait for the rest to load.
_LAZY = {
    "Ragged": "scheduler.functions.composites",
    "RayCluster": "scheduler.cluster",
    "Sparse": "scheduler.functions.composites",
    "Variable": "scheduler.tracing.variable",
    "cond": "scheduler.tracing.control",
    "device": "scheduler.tracing.control",
    "function": "scheduler.tracing.function",
    "grad": "scheduler.tracing.grad",
    "make_examples": "scheduler.formats.examples.making",
    "op": "scheduler.tracing.op",
    "partition": "scheduler.export.partitioned",
    "random": "scheduler.tracing.random",
    "stop_gradient": "scheduler.tracing.grad",
    "recv": "scheduler.tracing.streams",
    "send": "scheduler.tracing.streams",
    "trace": "scheduler.timeline",
    "value_and_grad": "scheduler.tracing.grad",
    "while_loop": "scheduler.tracing.control",
}
_LAZY_PACKAGES = ("serving", "testing")

if TYPE_CHECKING:
    from scheduler.cluster import RayCluster
    from scheduler.export.partitioned import partition
    from scheduler.formats.examples.making import make_examples
    from scheduler.functions.composites import Ragged, Sparse
    from scheduler.timeline import trace
    from scheduler.tracing.control import cond, device, while_loop
    from scheduler.tracing.function import function
    from scheduler.tracing.grad import grad, stop_gradient, value_and_grad
    from scheduler.tracing.op import op
    from scheduler.tracing.random import random
    from scheduler.tracing.streams import recv, send
    from scheduler.tracing.variable import Variable
else:

    def __getattr__(name):
        if name in _LAZY_PACKAGES:
            return import_module(f"{__name__}.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_LAZY[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_LAZY, *_LAZY_PACKAGES})


__all__ = [
    "OBJECT",
    "Batching",
    "BlockingFunctionRuntime",
    "BlockingInstance",
    "BlockingRuntime",
    "BlockingStream",
    "Code",
    "EndOfStream",
    "Error",
    "Function",
    "FunctionRuntime",
    "Instance",
    "Model",
    "ModelVariable",
    "Ragged",
    "RayCluster",
    "Runtime",
    "Sparse",
    "Spec",
    "Stream",
    "Variable",
    "cond",
    "device",
    "function",
    "grad",
    "load",
    "make_examples",
    "op",
    "open_blocking_runtime",
    "open_runtime",
    "partition",
    "random",
    "recv",
    "send",
    "stop_gradient",
    "trace",
    "value_and_grad",
    "while_loop",
]
