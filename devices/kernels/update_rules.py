"""From one update rule to its ops: for references and resources, dense and sparse.

A rule is a pure function. Its parameters are its op's inputs and attrs, each input marked as
`State`, `Scalar` or `Gradient`, and it returns the new value of each `State`. Those come first.
"""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from itertools import product
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from devices.dtypes import FLOAT32, HALVES, INDICES, INEXACT, DType
from devices.errors import Code, invalid
from devices.kernels import Ref, T, Tensor, kernel
from devices.kernels.operands import check_indices, scalar
from devices.kernels.type_attrs import Tindices
from devices.kernels.variables import Variable

State: TypeAlias = Annotated[Any, "a variable's value"]
Scalar: TypeAlias = Annotated[Any, "a hyperparameter"]
Gradient: TypeAlias = Annotated[Any, "a tensor of the variables' shape"]

Rule: TypeAlias = Callable[..., Sequence[Any]]
Check: TypeAlias = Callable[..., None]
R = TypeVar("R", bound=Rule)


def rule(
    name: str,
    *,
    refs: bool = True,
    sparse: bool = True,
    dtypes: frozenset[DType] = INEXACT,
    check_sparse: Check | None = None,
) -> Callable[[R], R]:
    """Declare `ResourceApply<name>` and, unless told not to, its ref and sparse forms.

    `check_sparse` gets the scalars and attrs by name, where only the sparse forms vet them.
    """

    def declare(function: R) -> R:
        for is_ref, is_sparse in product({False, refs}, {False, sparse}):
            op = f"{'' if is_ref else 'Resource'}{'Sparse' if is_sparse else ''}Apply{name}"
            allowed: dict[str, Any] = {"T": dtypes} | ({"Tindices": INDICES} if is_sparse else {})
            apply = _make_kernel(function, check_sparse if is_sparse else None, is_ref, is_sparse)
            kernel(op, outputs="out", stateful=True, **allowed)(apply)
        return function

    return declare


def _make_kernel(
    function: Rule, check: Check | None, is_ref: bool, is_sparse: bool
) -> Callable[..., Any]:
    parameters = list(signature(function).parameters.values())
    roles = [parameter.annotation for parameter in parameters]
    state_count, grad_at = roles.count(State), roles.index(Gradient)
    scalars_at = {p.name: i for i, p in enumerate(parameters) if p.annotation == Scalar}
    missing = Code.FAILED_PRECONDITION if is_ref else Code.INTERNAL

    def apply(*inputs: Any, use_locking: bool = False, **attrs: Any) -> Any:
        arguments = list(inputs)
        indices = arguments.pop(grad_at + 1) if is_sparse else None
        variables, grad = arguments[:state_count], arguments[grad_at]
        values = [variable.peek(grad.dtype, missing) for variable in variables]
        for name, position in scalars_at.items():
            # Arithmetic on a NumPy scalar is ten times as quick as on a 0-d array.
            arguments[position] = scalar(arguments[position], name)[()]
        if check:
            check(**{name: arguments[position] for name, position in scalars_at.items()}, **attrs)
        _check_shapes(variables, values, grad, indices)

        def step(states: Sequence[Any], gradient: Any) -> Sequence[Any]:
            arguments[:state_count], arguments[grad_at] = states, gradient
            if grad.dtype not in HALVES:
                return function(*arguments, **attrs)
            wide = function(*(argument.astype(FLOAT32) for argument in arguments), **attrs)
            return [state.astype(grad.dtype) for state in wide]

        if is_sparse:
            _update_rows(variables, values, step, grad, indices)
        else:
            for variable, old, new in zip(variables, values, step(values, grad), strict=True):
                if new is not old:
                    variable.adopt(new)
        return variables[0] if is_ref else None

    apply.__signature__ = _op_signature(parameters, is_ref, is_sparse)  # type: ignore[attr-defined]
    return apply


def _op_signature(parameters: Sequence[Parameter], is_ref: bool, is_sparse: bool) -> Signature:
    tensor, ref, indices = Tensor[T], Ref[T], Tensor[Tindices]  # type: ignore[valid-type]
    declared = []
    for parameter in parameters:
        if parameter.annotation == State:
            declared.append(parameter.replace(annotation=ref if is_ref else Variable))
        elif parameter.annotation == Gradient and is_sparse:
            declared.append(parameter.replace(name="grad", annotation=tensor))
            declared.append(parameter.replace(name="indices", annotation=indices))
        elif parameter.annotation in (Gradient, Scalar):
            declared.append(parameter.replace(annotation=tensor))
        else:
            declared.append(parameter)
    locking = Parameter("use_locking", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
    return Signature([*declared, locking], return_annotation=ref if is_ref else None)


def _check_shapes(
    variables: Sequence[Variable], values: Sequence[Any], grad: Any, indices: Any
) -> None:
    shape = values[0].shape
    for variable, value in zip(variables, values, strict=True):
        if value.shape != shape:
            raise invalid(f"The {variable} has shape {list(value.shape)}, not {list(shape)}.")
    if indices is not None:
        if not shape or indices.ndim != 1:
            raise invalid("A sparse update needs a variable with rows, and a vector of indices.")
        check_indices(indices, shape[0], "indices")
        shape = (len(indices), *shape[1:])
    if grad.shape != shape:
        raise invalid(f"The gradient has shape {list(grad.shape)}, not {list(shape)}.")


def _update_rows(
    variables: Sequence[Variable],
    values: Sequence[Any],
    step: Callable[[Sequence[Any], Any], Sequence[Any]],
    grad: Any,
    indices: Any,
) -> None:
    """Step the indexed rows, once for each time that they are named, and only then write them."""
    order = np.argsort(indices, kind="stable")
    rows, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
    states = step([value[rows] for value in values], grad[order[starts]])
    repeated, occurrence = np.flatnonzero(counts > 1), 1
    while repeated.size:
        gradient = grad[order[starts[repeated] + occurrence]]
        for state, new in zip(states, step([s[repeated] for s in states], gradient), strict=True):
            state[repeated] = new
        occurrence += 1
        repeated = repeated[counts[repeated] > occurrence]
    for target, state in zip([v.writable(rows) for v in variables], states, strict=True):
        target[rows] = state
