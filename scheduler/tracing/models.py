"""A loaded model's function, called from a traced one."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from scheduler.functions.function import Concrete, Function
from scheduler.functions.saved_function import SavedFunction
from scheduler.functions.saved_trace import SavedTrace
from scheduler.functions.signature import Signature
from scheduler.graph.attributes import fingerprint
from scheduler.graph.graph import reachable
from scheduler.ops.deadness import RECVS, SENDS
from scheduler.ops.transfers import key_of
from scheduler.passes.check import UnknownOps
from scheduler.tracing.scope import TraceState, at_users_line, current_scope
from scheduler.tracing.tensors import as_tracer, has_tracer, tracers_of
from scheduler.tracing.tracer import Dims, Tracer
from scheduler.tracing.views import output_of


def call_loaded(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    scope = current_scope(f"The loaded function {function.name!r}")
    with at_users_line():
        if isinstance(function, SavedFunction):
            (function, args), kwargs = function.choose(args, kwargs, _stacked), {}
        args, kwargs = [*map(_stacked, args)], {key: _stacked(v) for key, v in kwargs.items()}
        concrete = _concrete(function, args, scope.trace)
        inputs = [as_tracer(tensor) for tensor in concrete.flatten(args, kwargs)]
        dims = _output_dims(function, concrete, inputs)
    node = scope.add_in_order(
        (*function.models, *_own_transfers(concrete)),
        "StatefulPartitionedCall",
        [*map(output_of, inputs)],
        name=function.name,
        f=concrete.body,
        Tout=concrete.body.output_dtypes,
    )
    scope.targets.append(node.name)
    return concrete.unflatten(tracers_of(node, dims))


Function._call_in_trace = call_loaded


def _own_transfers(concrete: Concrete) -> set[Hashable]:
    """The keys that a function both sends and receives. Two partitioned files may share keys."""
    if _own_transfers not in (derived := concrete.body.derived):
        nodes = [node for graph in reachable(concrete.body.graph) for node in graph.nodes]
        sent, received = (
            {key_of(n) for n in nodes if n.schema.name in ops} for ops in (SENDS, RECVS)
        )
        derived[_own_transfers] = sent & received
    keys: set[Hashable] = derived[_own_transfers]
    return keys


def _stacked(value: Any) -> Any:
    return as_tracer(value) if has_tracer(value) else value


def _concrete(function: Function, args: Sequence[Any], trace: TraceState) -> Concrete:
    attrs = function.checked_attrs(function.implied_attrs(args))
    if (key := (function.identity, fingerprint(attrs))) not in trace.callees:
        if unknown := function.unsupported_ops(attrs):
            raise UnknownOps(unknown)
        trace.callees[key] = function.concrete(attrs)
        trace.size += function.size
    return trace.callees[key]


def _output_dims(function: Function, concrete: Concrete, inputs: Sequence[Tracer]) -> list[Dims]:
    """The results' shapes, as inferred from the inputs', or else as a signature declares them."""
    from scheduler.passes.shapes.abstract_values import AbstractValue
    from scheduler.passes.shapes.inference import (
        ShapeInference,  # It is slow to load, and few traces need it.
    )

    given = [
        AbstractValue.of(tracer.shape if tracer.is_static else None, tracer.dtype)
        for tracer in inputs
    ]
    inferred = [known.shape for known in ShapeInference().infer(concrete.body.graph, given).results]
    declared: list[Dims] = [None] * len(inferred)
    if isinstance(function, Signature | SavedTrace):
        declared = [spec.shape for spec in function.flat_outputs.values()]
    return [i if isinstance(i, tuple) else d for i, d in zip(inferred, declared, strict=True)]
