"""A signature's sparse and ragged tensors: what it takes for one, and how it gives one back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from attrs import field, frozen

from devices.errors import Error, invalid
from devices.shapes import Shape
from scheduler.functions.composites import Ragged, Sparse, unnest
from scheduler.functions.values import Spec, Symbolic
from scheduler.graph.definitions import Composite


@frozen(repr=False)
class CompositeSpec(Spec):
    """What a signature declares of a sparse or a ragged tensor."""

    kind: type[Sparse] | type[Ragged] = field(kw_only=True)
    parts: Mapping[str, Spec] = field(kw_only=True, eq=False)  # By name, in their order.

    @staticmethod
    def of(composite: Composite, specs: Mapping[str, Spec]) -> "CompositeSpec":
        parts = {name: specs[key] for name, key in composite.keys.items()}
        kind = Sparse if composite.is_sparse else Ragged
        return CompositeSpec(parts["values"].dtype, composite.shape, kind=kind, parts=parts)

    def __str__(self) -> str:
        return f"{self.kind.__name__.lower()} {Spec.__str__(self)}"

    def __repr__(self) -> str:
        return f"<Spec of {self}>"

    def accept(self, value: Any, name: str) -> Sparse | Ragged:
        try:
            given = zip(self.parts.items(), self._parts_of(value), strict=True)
            parts = [_accept_part(part, spec, f"Its {key}") for (key, spec), part in given]
            composite = self.kind.of_parts(parts)
            if not any(isinstance(part, Symbolic) for part in parts):
                composite.check()  # Again, since the caller may have written to the arrays.
                self._check_shape(composite)
        except Error as error:
            raise Error(error.code, f"{name} must be a {self}. {error.message}") from None
        return composite

    def _parts_of(self, value: Any) -> Sequence[Any]:
        if isinstance(value, self.kind):
            if len(parts := value.parts) != len(self.parts):
                raise invalid(f"Its ragged rank is {len(parts) - 1}, not {len(self.parts) - 1}.")
            return parts
        if self.kind is Ragged:
            return unnest(value, len(self.parts) - 1)
        if not hasattr(value, "tocoo"):
            raise invalid(f"Give a scheduler.Sparse or a SciPy matrix, not {type(value).__name__}.")
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()  # This also puts them in row-major order.
        return np.transpose(matrix.coords), matrix.data, matrix.shape

    def _check_shape(self, composite: Sparse | Ragged) -> None:
        if self.shape is None:
            return
        if len(composite.shape) != len(self.shape) or any(
            None not in (size, wanted) and size != wanted
            for size, wanted in zip(composite.shape, self.shape, strict=True)
        ):
            raise invalid(f"Its shape is {Shape(composite.shape)}.")
        nested_splits = composite.parts[1:] if isinstance(composite, Ragged) else ()
        for axis, (splits, wanted) in enumerate(zip(nested_splits, self.shape[1:], strict=False)):
            if wanted is not None and (np.diff(splits) != wanted).any():
                raise invalid(f"Its rows on axis {axis + 1} are not all of length {wanted}.")


def _accept_part(part: Any, spec: Spec, name: str) -> Any:
    """Convert one part. An empty list hides its inner sizes, so they are taken from the Spec."""
    if isinstance(part, list) and not part and spec.shape:
        part = np.empty((0, *(size or 0 for size in spec.shape[1:])))
    return spec.accept(part, name)
