"""A model's function, seen as one from rows of inputs to columns of results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from devices.dtypes import ARRAYS, COMPLEX, HALVES, STRING
from devices.errors import Error, invalid
from scheduler.cli.tables.columns import as_column
from scheduler.cli.tables.source import Array
from scheduler.formats.examples.declared import PARSERS, Feature, declared_features
from scheduler.functions.composite_specs import CompositeSpec
from scheduler.functions.composites import Ragged, Sparse
from scheduler.functions.saved_function import FunctionAsSignature
from scheduler.functions.signature import Signature
from scheduler.functions.subgraph import Subgraph
from scheduler.functions.values import Spec
from scheduler.graph.graph import all_nodes
from scheduler.passes.access import writes_state
from scheduler.passes.inline import inline
from scheduler.passes.rows.analysis import Cut, find_cuts
from scheduler.passes.shapes.abstract_values import AbstractValue
from scheduler.text import counted, listed

Scored = Signature | FunctionAsSignature | Subgraph

USUAL_BATCH_SIZE, DEEP_BATCH_SIZE = 1024, 32

# With these ops, what a row takes while it is computed dwarfs its inputs.
_DEEP_OPS = ("Conv", "DepthwiseConv", "_FusedConv", "BatchMatMul", "Einsum", "Decode", "Xla")


class RowwiseFunction:
    def __init__(self, function: Scored, fetches: Sequence[str], selected: Collection[str]) -> None:
        traces = function.traces if isinstance(function, FunctionAsSignature) else [function]
        self._function, self._concrete = function, traces[0].concrete({})
        self._has_one_graph = len(traces) == 1
        self._nodes = list(all_nodes(self._concrete.body.graph))
        self.inputs: Mapping[str, Spec]
        self.optional: Collection[str] = ()
        if isinstance(function, Signature):
            self.optional, declared = function.defaults, dict(function.outputs)
            fed, self._flat_outputs = function.fed_inputs, list(function.flat_outputs)
            self.inputs = {name: fed.get(name, spec) for name, spec in function.inputs.items()}
        elif isinstance(function, FunctionAsSignature):
            self.optional, declared = function.defaults, dict(function.outputs)
            self.inputs, self._flat_outputs = function.inputs, list(declared)
        else:
            dtypes, self._flat_outputs = self._concrete.body.output_dtypes, list(fetches)
            declared = dict(zip(fetches, map(Spec, dtypes), strict=True))
            self.inputs = {name.removesuffix(":0"): x for name, x in function.inputs.items()}
        if unknown := [name for name in selected if name not in declared]:
            raise invalid(
                f"--select names {listed(unknown)}, but the outputs are {listed(declared)}."
            )
        self.outputs = {name: declared[name] for name in selected or declared}
        # A function of scalars takes one row at a time, and all that it gives is that row's.
        self.has_rows = any(spec.shape != () for spec in self.inputs.values())

    @property
    def features(self) -> Sequence[Feature]:
        """Those of the Examples that it parses."""
        if not any(node.op in PARSERS for node in self._nodes):
            return ()
        return declared_features(inline(self._concrete.body.graph))

    @property
    def tolerance(self) -> float:
        """How far rounding alone may move a result, as a share of the largest."""
        return 1e-4 if all(HALVES.isdisjoint(node.dtypes) for node in self._nodes) else 3e-2

    def batch_sizes(self, fed: Collection[str], asked: int | None) -> tuple[int, int | None]:
        """How many of the table's rows go into a call, and how many it must be padded to."""
        shapes = [self.inputs[name].shape for name in fed]
        fixed = {shape[0] for shape in shapes if shape and shape[0] is not None}
        if len(fixed) > 1 or 0 in fixed:
            takes = ", ".join(f"{name!r}: {self.inputs[name]}" for name in fed)
            raise invalid(f"The model's inputs do not have one axis of rows in common: {takes}.")
        padded = next(iter(fixed), None)
        # Writes to variables would otherwise reach the rows in steps of the batch's size.
        if () in shapes or any(map(writes_state, self._nodes)):
            return 1, padded
        is_deep = any(node.op.startswith(_DEEP_OPS) for node in self._nodes)
        return padded or asked or (DEEP_BATCH_SIZE if is_deep else USUAL_BATCH_SIZE), padded

    def item(self, inputs: dict[str, Any]) -> Any:
        """The arguments of a call, as `map` takes them."""
        return self._in_order(inputs) if isinstance(self._function, Subgraph) else inputs

    def _in_order(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(inputs[name] for name in self.inputs)

    def keeps_rows_apart(self, inputs: dict[str, Any]) -> bool:
        """Whether the graph shows that each row's results depend on that row alone."""
        specs = (*self.inputs.values(), *self.outputs.values())
        is_plain = self._has_one_graph and CompositeSpec not in map(type, specs)
        if not is_plain or inputs.keys() != self.inputs.keys():
            return False
        if isinstance(self._function, Signature):
            tensors = self._concrete.flatten((), inputs)
        else:
            tensors = self._concrete.flatten(self._in_order(inputs), {})
        shapes = [AbstractValue((1, *tensor.shape[1:])) for tensor in tensors]
        try:
            found = find_cuts(self._concrete.body.graph, shapes, range(len(tensors)))
        except Error:
            return False
        cuts = dict(zip(self._flat_outputs, found, strict=True))
        for name in self.outputs:
            if cuts[name] != Cut(0, 1):
                raise _no_rows(name, "Its first axis is not the rows")
        return True

    def columns(self, results: Any, count: int) -> dict[str, Array]:
        """The results of a call that was given so many rows."""
        if not isinstance(results, dict):
            results = dict(zip(self._flat_outputs, results, strict=True))
        return {name: self._column(name, results[name], count) for name in self.outputs}

    def _column(self, name: str, value: Any, count: int) -> Array:
        is_dense = not isinstance(value, Ragged | Sparse)
        if is_dense and (
            value.dtype not in ARRAYS - COMPLEX
            or (value.dtype == STRING and value.size and type(value.flat[0]) is not bytes)
        ):
            raise invalid(f"No table holds the output {name!r}. Choose the others with --select.")
        if self.has_rows:
            if value.shape[:1] != (count,):
                raise _no_rows(
                    name, f"For {counted(count, 'row')} its shape is {list(value.shape)}"
                )
            return as_column(value)
        if is_dense:
            return as_column(value[np.newaxis])
        return pa.ListArray.from_arrays([0, value.shape[0]], as_column(value))

    @property
    def cell_shapes(self) -> dict[str, tuple[int | None, ...] | None]:
        """The declared shape of each dense result's part for one row."""
        dense = {name: spec.shape for name, spec in self.outputs.items() if type(spec) is Spec}
        return {name: shape and shape[self.has_rows :] for name, shape in dense.items()}

    def no_results(self) -> dict[str, Array]:
        """The columns for a table that has no rows."""
        shapes = self.cell_shapes
        return {
            name: as_column(np.empty((0, *(n or 0 for n in shapes.get(name) or ())), spec.dtype))
            for name, spec in self.outputs.items()
        }


def _no_rows(name: str, why: str) -> Error:
    return invalid(
        f"The output {name!r} does not have a row for each row of the input. {why}. Choose the "
        "others with --select."
    )
