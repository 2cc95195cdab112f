"""Supply a user's op to loaded graphs that have a node of its name."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from devices.dtypes import FLOAT32, DType
from devices.errors import Error, invalid
from devices.kernels import find_op
from scheduler.functions.values import Spec
from scheduler.ops.user import UserCode
from scheduler.tracing import trees
from scheduler.tracing.op_call import OpCall, OpDefinition, takes_any_keyword

_COUNT = re.compile("M|N[a-z]*")  # What TensorFlow calls the length of a list of tensors.
_TRIAL_SHAPES = (None, *((1,) * rank for rank in (1, 2, 3, 4, 5, 0)))


class NamedOp:
    """A named op, as a loaded graph uses it: tensors by position, and attrs by keyword."""

    def __init__(self, op: OpDefinition) -> None:
        self._op = op

    def bind(
        self, dtypes: Sequence[DType], attrs: Mapping[str, Any]
    ) -> tuple[UserCode, tuple[DType, ...]]:
        signature, name = self._op.signature, self._op.name
        settings = {}
        for key, value in attrs.items():
            if key in signature.parameters:
                settings[key] = _as_parameter(value, signature.parameters[key])
            elif takes_any_keyword(signature):
                settings[key] = value
            elif not _states_types_or_a_count(key, value):
                raise invalid(
                    f"The op {name!r} doesn't take the attr {key!r}, and ignoring it could change "
                    f"the result. Add the keyword parameter `{key}` to its function."
                )
        try:
            signature.bind(*dtypes, **settings)
        except TypeError as why:
            raise invalid(
                f"The op {name}{signature} doesn't fit a node with {len(dtypes)} inputs and the "
                f"attrs {list(settings)}: {why}."
            ) from None
        call = self._call_with(len(dtypes), settings)
        return call.code(), call.fix_dtypes(self._results(call, dtypes)[1])

    def slot(self, port: str, index: int | None) -> int:
        """Find a named output, by the keys or fields of `returns`, or else by the built-in op."""
        parameters = self._op.signature.parameters.values()
        count = sum(p.kind is not p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
        try:
            structure, specs = self._results(self._call_with(count, {}), [FLOAT32] * count)
        except Error:  # `returns` needs the node's attrs, as it does for a list of outputs.
            return index or 0
        if len(specs) == 1 or structure[0] is list:
            return index or 0
        built_in = find_op(self._op.name)
        names = [path[0] for path in trees.paths(structure)] if structure[1] else []
        if port not in (names := names or [*(built_in.output_names if built_in else ())]):
            raise invalid(
                f"A function reads the output {port!r} of the op {self._op.name!r}. Make `returns` "
                "a dict by the outputs' names and in their order, or a list for a list of outputs."
            )
        return names.index(port) + (index or 0)

    def _call_with(self, count: int, settings: Mapping[str, Any]) -> OpCall:
        return OpCall(self._op, trees.flatten((tuple(range(count)), {}))[1], settings)

    def _results(self, call: OpCall, dtypes: Sequence[DType]) -> tuple[trees.Structure, list[Spec]]:
        """The results' Specs. Only dtypes count, so any shapes that `returns` takes will do."""
        failures = []
        for shape in _TRIAL_SHAPES:
            try:
                return call.results([Spec(dtype, shape) for dtype in dtypes])
            except (TypeError, ValueError, IndexError) as failure:
                failures.append(failure)
        raise invalid(
            f"`returns` of the op {self._op.name!r} must work on Specs whose shape is None, as a "
            f"loaded graph's are until the run, but it raised {failures[0]!r}."
        ) from failures[0]


def _as_parameter(value: Any, parameter: inspect.Parameter) -> Any:
    """An attr as an argument. Bytes are decoded if the parameter's type or default is `str`."""
    wants_text = parameter.annotation in (str, "str") or isinstance(parameter.default, str)
    is_text = wants_text and isinstance(value, bytes)
    return value.decode(errors="surrogateescape") if is_text else value


def _states_types_or_a_count(name: str, value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    is_count = type(value) is int and _COUNT.fullmatch(name) is not None
    return is_count or all(isinstance(item, np.dtype) for item in items)
