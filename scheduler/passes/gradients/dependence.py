"""Which tensors vary with which, along edges that can carry a gradient.

A set of sources is an integer, with a bit for each.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import TypeAlias

from devices.dtypes import INTEGERS, DType
from scheduler.graph.graph import Body, callees
from scheduler.graph.nodes import Node, Output
from scheduler.ops.calls import WHILES
from scheduler.ops.deadness import FRAME
from scheduler.passes.gradients.registry import DIFFERENTIABLE, is_flat

Summary: TypeAlias = tuple[int, ...]  # For each of a function's results, the set of its arguments.

# TensorFlow gives an integer argument a gradient through these. Otherwise integers are constants.
_ALSO_FOR_INTEGERS = frozenset(
    """Abs Add AddN AddV2 BroadcastTo Cast Concat ConcatV2 ExpandDims Fill Identity MatMul Maximum
    Minimum Mul Neg Pack Reshape ReverseV2 Select Slice Split SplitV Square SquaredDifference
    Squeeze StridedSlice Sub Sum Transpose Unpack""".split()
)


def bits(flags: Iterable[object]) -> int:
    """The set of the positions whose item is true."""
    return sum(1 << position for position, flag in enumerate(flags) if flag)


def members(sources: int) -> tuple[int, ...]:
    return tuple(position for position in range(sources.bit_length()) if sources >> position & 1)


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def summary(body: Body) -> Summary:
    if Summary not in body.derived:
        _summarize(body)
    found: Summary = body.derived[Summary]
    return found


def spread(
    nodes: Iterable[Node],
    dtype_of: Callable[[Output], DType],
    sources: Mapping[Output, int],
    summary_of: Callable[[Body], Summary] = summary,
) -> dict[Output, int]:
    """The sources that each tensor varies with, for the tensors that vary at all."""
    reached = dict(sources)
    for node in nodes:
        if reached.keys().isdisjoint(node.inputs) or is_flat(node.schema.name):
            continue
        inputs = [reached.get(output, 0) for output in node.inputs]
        if node.op == "IdentityN":
            outputs = inputs
        elif node.schema.name in WHILES:
            outputs = after_iterating(summary_of(node.attrs["body"]), inputs)
        elif node.schema is not FRAME and (bodies := list(callees(node))):
            arguments = inputs[len(inputs) - len(bodies[0].input_dtypes) :]
            branches = [_substitute(summary_of(body), arguments) for body in bodies]
            outputs = [union(sets) for sets in zip(*branches, strict=True)]
        else:
            outputs = _through_op(node, inputs, [*map(dtype_of, node.inputs)])
        for output, dtype, found in zip(node.outputs, node.dtypes, outputs, strict=True):
            if found and dtype in DIFFERENTIABLE:
                reached[output] = found
    return reached


def _through_op(node: Node, inputs: Sequence[int], dtypes: Sequence[DType]) -> list[int]:
    if node.op in _ALSO_FOR_INTEGERS and node.attrs.get("T", dtypes[0]) in INTEGERS:
        return [union(inputs)] * len(node.dtypes)
    found = union(of for of, dtype in zip(inputs, dtypes, strict=True) if dtype not in INTEGERS)
    return [0 if dtype in INTEGERS else found for dtype in node.dtypes]


def _substitute(results: Summary, arguments: Sequence[int]) -> list[int]:
    return [union(arguments[position] for position in members(sources)) for sources in results]


def after_iterating(body: Summary, state: list[int]) -> list[int]:
    """The sources of a loop's variables after any number of trips."""
    while (later := list(map(or_, state, _substitute(body, state)))) != state:
        state = later
    return state


def _summarize(root: Body) -> None:
    """Summarize a function and its callees. Recursive ones start from nothing and grow."""
    found: dict[Body, Summary] = {root: (0,) * len(root.output_dtypes)}
    callers: dict[Body, dict[Body, None]] = defaultdict(dict)
    stale = {root: None}  # A stack without repeats, as calls may nest too deeply to recurse.

    def so_far(callee: Body) -> Summary:
        return found[callee] if callee in found else summary(callee)

    while stale:
        body, _ = stale.popitem()
        unseen: dict[Body, None] = {}
        for callee in _callees_of(body):
            callers[callee][body] = None
            if callee not in found and Summary not in callee.derived:
                found[callee] = (0,) * len(callee.output_dtypes)
                unseen[callee] = None
        if unseen:
            stale |= {body: None, **unseen}
        elif (new := _summary(body, so_far)) != found[body]:
            found[body] = new
            stale |= callers[body]
    for body, results in found.items():
        body.derived[Summary] = results


def _callees_of(body: Body) -> list[Body]:
    nodes = () if body.custom_gradient else body.graph.nodes
    return [callee for node in nodes for callee in callees(node)]


def _summary(body: Body, summary_of: Callable[[Body], Summary]) -> Summary:
    varied = bits(dtype in DIFFERENTIABLE for dtype in body.input_dtypes)
    if body.custom_gradient:  # Such a gradient may depend on any argument.
        return tuple(varied if dtype in DIFFERENTIABLE else 0 for dtype in body.output_dtypes)
    graph = body.graph
    sources = {Output(graph.parameters[position]): 1 << position for position in members(varied)}
    reached = spread(graph.nodes, graph.dtype, sources, summary_of)
    return tuple(reached.get(result, 0) for result in graph.results)
