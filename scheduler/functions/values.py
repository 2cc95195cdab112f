"""The border between a caller's values and a run's: neither side can change the other's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from devices import dtypes
from devices.dtypes import Box, DType, Opaque, name_of
from devices.errors import invalid
from devices.shapes import UNKNOWN_SHAPE, Shape


def as_dtype(given: Any) -> DType:
    """A dtype from its name, a NumPy type, or `str` or `bytes`."""
    if isinstance(given, str) and given in ("string", "resource", "variant", "pyobject"):
        return dtypes.STRING if given == "string" else dtypes.named(given)
    try:
        dtype = np.dtype(given)
    except TypeError:
        raise invalid(f"{given!r} is not a dtype. Write one such as 'float32'.") from None
    return dtypes.STRING if dtype.kind in "SUT" else dtype.newbyteorder("=")


def _as_shape(given: Shape | Sequence[int | None] | None) -> Shape:
    if isinstance(given, Shape):
        return given
    return (
        UNKNOWN_SHAPE if given is None else Shape(tuple(d if d is None else int(d) for d in given))
    )


class Symbolic:
    """A tensor that has no value yet, such as one that is being traced."""

    __slots__ = ()

    @property
    def python_class(self) -> type:
        raise NotImplementedError

    def as_input(self, spec: "Spec", name: str) -> Any:
        raise NotImplementedError

    def has_shape(self, sizes: tuple[int | None, ...]) -> bool:
        """Whether it is known to have these sizes, among which None is any."""
        raise NotImplementedError


@frozen
class Spec:
    """A tensor's dtype and shape. `None` stands for an unknown size, or an unknown rank."""

    dtype: DType = field(converter=as_dtype)
    partial_shape: Shape = field(converter=_as_shape, default=UNKNOWN_SHAPE, alias="shape")

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The sizes, with None for an unknown one, or just None if the rank is unknown."""
        return self.partial_shape.dims

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}{self.partial_shape}"

    def __repr__(self) -> str:
        return f"Spec({name_of(self.dtype)!r}, {self.shape})"

    def accept(self, value: Any, name: str) -> Any:
        """Convert a value to a tensor of this Spec, or raise an Error that calls it `name`."""
        if type(value) is not np.ndarray or value.dtype != self.dtype or self.dtype.hasobject:
            if self.dtype == dtypes.OBJECT:
                return dtypes.box(value)
            if isinstance(value, Symbolic):
                return value.as_input(self, name)
            try:
                value = _convert(value, self.dtype)
            except (ValueError, TypeError, OverflowError) as why:
                raise invalid(f"{name} must be {self}, but {why}.") from None
        if not self.partial_shape.admits(value.shape):
            raise invalid(f"{name} must be {self}, but its shape is {list(value.shape)}.")
        return value


OBJECT = Spec(dtypes.OBJECT, ())
"""The Spec of any Python object, which passes untouched."""


def _convert(value: Any, dtype: DType) -> Any:
    if dtype == dtypes.STRING:
        return _strings(value)
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError("it has masked items; fill them first")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError("its rows differ in length") from None
    if dtype in dtypes.OPAQUE:
        if array.ndim or not isinstance(array.item(), Opaque) or array.item().dtype != dtype:
            raise TypeError("it is not one that a call returned")
        return array.item()
    if dtype.names or array.dtype == dtype:  # The first is an unknown op's, which nothing reads.
        return array
    given, wanted = kind_of(array.dtype), kind_of(dtype)
    is_typed = hasattr(value, "dtype") and array.dtype != dtypes.FLOAT64
    if array.size == 0 and not is_typed:
        return array.astype(dtype)
    if not hasattr(value, "dtype") and (given == "O" or (given, wanted) == ("f", "i")):
        items = np.array(value, dtype=object)
        if all(isinstance(item, int | float | np.integer | np.floating) for item in items.flat):
            if wanted == "i":
                return _whole_numbers(items, dtype)
            return _numbers(items.astype(np.float64), dtype)
    if given not in "bifc":
        raise TypeError(f"it holds {type(array.item(0)).__name__ if array.size else 'no numbers'}")
    if given != wanted and (is_typed or given in "bc"):
        raise TypeError(f"it is {array.dtype}; convert it with astype() if that is what you mean")
    return _numbers(array, dtype)


def kind_of(dtype: DType) -> str:
    return "f" if dtype in dtypes.NOT_IN_NUMPY else "i" if dtype.kind == "u" else dtype.kind


def _numbers(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Convert, allowing a float to be rounded, and nothing else to change."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if kind_of(dtype) in "fc":
            if (are_finite := np.isfinite(converted)).all():
                return converted
            changed = np.isfinite(array) & ~are_finite
        else:
            changed = converted != array
            if dtype.kind in "iu" and kind_of(array.dtype) == "f":  # 2.0**63 "equals" the maximum.
                changed |= array.astype(np.float64) >= float(np.iinfo(dtype).max + 1)
    if changed.any():
        raise ValueError(f"it holds {array[changed].flat[0]}, which {name_of(dtype)} can't")
    return converted


def _whole_numbers(items: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Convert items one by one, as NumPy rounds a list's large integers if it has a float too."""
    limits = np.iinfo(dtype)
    for item in items.flat:
        if item % 1 != 0 or not limits.min <= int(item) <= limits.max:
            raise ValueError(f"it holds {item}, which {name_of(dtype)} can't")
    return np.array([int(item) for item in items.flat], dtype).reshape(items.shape)


def _strings(value: Any) -> NDArray[Any]:
    array = np.array(value, dtype=object, order="C")
    items = array.reshape(-1)
    if set(map(type, items.tolist())) <= {bytes}:
        return array
    for index, item in enumerate(items):
        if type(item) is not bytes:
            if not isinstance(item, str | bytes | bytearray):
                what = (
                    "rows that differ in length" if isinstance(item, list) else type(item).__name__
                )
                raise TypeError(f"it holds {what}")
            items[index] = item.encode() if isinstance(item, str) else bytes(item)
    return array


def copy_of(tensor: Any) -> Any:
    """An array that nobody else can change. An object is never copied."""
    return tensor if type(tensor) is Box else np.array(tensor, order="C")


def hand_over(results: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Results as arrays that are the caller's alone, or as the objects that they hold."""
    taken = set(map(_owner_id, args))
    arrays = []
    for value in results:
        if type(value) is Box:
            arrays.append(value.value)
        elif _is_all_of_its_memory(value) and (owner := _owner_id(value)) not in taken:
            taken.add(owner)
            arrays.append(value)
        else:
            arrays.append(np.array(value, order="C"))
    return arrays


def _owner_id(value: Any) -> int:
    return id(value if not isinstance(value, np.ndarray) or value.base is None else value.base)


def _is_all_of_its_memory(value: Any) -> bool:
    """Whether it is a writeable array, or all of one reshaped. The runtime's own are read-only."""
    if type(value) is not np.ndarray or not value.flags.writeable:
        return False
    if (owner := value.base) is None:
        return True
    is_fresh = type(owner) is np.ndarray and owner.base is None and owner.flags.writeable
    return is_fresh and value.flags.c_contiguous and value.nbytes == owner.nbytes
