"""Lookup tables. Most ops come in two forms: on a reference, and as V2 on a resource."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np

from devices.dtypes import ARRAYS, INTEGERS, STRING, DType
from devices.errors import invalid
from devices.kernels import Context, Ref, Tensor, Trait, kernel
from devices.kernels.operands import Ints, check_rank
from devices.kernels.table_kinds import DenseTable, FixedTable, LookupTable
from devices.kernels.texts import text
from devices.kernels.type_attrs import Tin, Tout, Tvalues
from devices.kernels.vocabularies import fill_from_file
from devices.shapes import Shape

key_dtype = TypeVar("key_dtype")
Tkey = TypeVar("Tkey")
Tval = TypeVar("Tval")
Tkeys = TypeVar("Tkeys")

_KEYS = INTEGERS | {STRING}
_SCALAR = Shape(())
_BUCKETS = 131072
_MAX_LOAD = float(np.float32(0.8))


def _creator(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return kernel(
        name,
        Trait.NO_EFFECT,
        outputs="table_handle",
        stateful=True,
        key_dtype=_KEYS,
        value_dtype=ARRAYS,
    )


def _name(
    *, container: str = "", shared_name: str = "", use_node_name_sharing: bool = False
) -> str:
    return shared_name


Named = Annotated[Any, _name]


def _shared(
    context: Context, create: Callable[[], LookupTable], keys: DType, values: DType
) -> LookupTable:
    table = _table(context.state(create))
    table.check_dtypes(keys, values)  # Another node of the same name may have created it.
    return table


def _table(handle: object) -> LookupTable:
    if not isinstance(handle, LookupTable):
        raise invalid(f"Expected the handle of a table, not of a {type(handle).__name__}.")
    return handle


def _fixed(handle: object) -> FixedTable:
    if not isinstance(table := _table(handle), FixedTable):
        raise invalid(f"The {table} is mutable, so it is filled by insertion or by import.")
    return table


def _value_sizes(shape: Shape, ranks: Ints) -> Ints:
    if shape.dims is None or None in shape.dims or len(shape.dims) not in ranks:
        raise invalid(f"Attr 'value_shape' must be known, and of a rank in {ranks}, not {shape}.")
    return tuple(size or 0 for size in shape.dims)


def _declare_scalar_tables(name: str, kind: type[LookupTable]) -> None:
    for suffix, handle in ("", Ref[bytes]), ("V2", LookupTable):

        @_creator(name + suffix)
        def shared_table(
            *, key_dtype: DType, value_dtype: DType, context: Context, **attrs: Named
        ) -> handle:  # type: ignore[valid-type]
            dtypes = key_dtype, value_dtype
            return _shared(context, lambda: kind(_name(**attrs), *dtypes), *dtypes)

    @_creator(f"Anonymous{name}")
    def anonymous_table(*, key_dtype: DType, value_dtype: DType) -> LookupTable:
        return kind("", key_dtype, value_dtype)


_declare_scalar_tables("HashTable", FixedTable)
_declare_scalar_tables("MutableHashTable", LookupTable)


@_creator("AnonymousMutableHashTableOfTensors")
def anonymous_table_of_tensors(
    *, key_dtype: DType, value_dtype: DType, value_shape: Shape = _SCALAR
) -> LookupTable:
    return LookupTable("", key_dtype, value_dtype, _value_sizes(value_shape, (1,)))


@_creator("AnonymousMutableDenseHashTable")
def anonymous_dense_table(
    empty_key: Tensor[key_dtype],
    deleted_key: Tensor[key_dtype],
    /,
    *,
    value_dtype: DType,
    value_shape: Shape = _SCALAR,
    initial_num_buckets: int = _BUCKETS,
    max_load_factor: float = _MAX_LOAD,
) -> LookupTable:
    sizes, reserved = _value_sizes(value_shape, (0, 1)), [empty_key, deleted_key]
    return DenseTable("", reserved, value_dtype, sizes, initial_num_buckets, max_load_factor)


def _shared_dense(
    context: Context,
    reserved: list[Any],
    *,
    value_dtype: DType,
    value_shape: Shape = _SCALAR,
    initial_num_buckets: int = _BUCKETS,
    max_load_factor: float = _MAX_LOAD,
    **attrs: Named,
) -> LookupTable:
    layout = value_dtype, _value_sizes(value_shape, (0, 1)), initial_num_buckets, max_load_factor
    dtypes = reserved[0].dtype, value_dtype
    return _shared(context, lambda: DenseTable(_name(**attrs), reserved, *layout), *dtypes)


@_creator("MutableDenseHashTableV2")
def dense_table_v2(
    empty_key: Tensor[key_dtype],
    deleted_key: Tensor[key_dtype],
    /,
    *,
    context: Context,
    **attrs: Annotated[Any, _shared_dense],
) -> LookupTable:
    return _shared_dense(context, [empty_key, deleted_key], **attrs)


@_creator("MutableDenseHashTable")
def dense_table(
    empty_key: Tensor[key_dtype], /, *, context: Context, **attrs: Annotated[Any, _shared_dense]
) -> Ref[bytes]:
    return _shared_dense(context, [empty_key], **attrs)


@kernel("LookupTableRemoveV2", stateful=True, Tin=_KEYS)
def remove(table_handle: LookupTable, keys: Tensor[Tin], /) -> None:
    _table(table_handle).remove(keys)


def _declare_form(suffix: str, handle: Any) -> None:
    @_creator(f"MutableHashTableOfTensors{suffix}")
    def table_of_tensors(
        *,
        key_dtype: DType,
        value_dtype: DType,
        value_shape: Shape = _SCALAR,
        context: Context,
        **attrs: Named,
    ) -> handle:
        dtypes, sizes = (key_dtype, value_dtype), _value_sizes(value_shape, (1,))
        return _shared(context, lambda: LookupTable(_name(**attrs), *dtypes, sizes), *dtypes)

    @kernel(
        f"LookupTableFind{suffix}",
        Trait.READ_ONLY,
        outputs="values",
        stateful=True,
        Tin=_KEYS,
        Tout=ARRAYS,
    )
    def find(
        table_handle: handle, keys: Tensor[Tin], default_value: Tensor[Tout], /
    ) -> Tensor[Tout]:
        return _table(table_handle).excerpt(keys).find(keys, default_value)

    @kernel(f"LookupTableInsert{suffix}", stateful=True, Tin=_KEYS, Tout=ARRAYS)
    def insert(table_handle: handle, keys: Tensor[Tin], values: Tensor[Tout], /) -> None:
        _table(table_handle).insert(keys, values)

    @kernel(f"LookupTableImport{suffix}", Trait.INITIALIZES, stateful=True, Tin=_KEYS, Tout=ARRAYS)
    def import_(table_handle: handle, keys: Tensor[Tin], values: Tensor[Tout], /) -> None:
        _table(table_handle).replace(keys, values)

    @kernel(
        f"LookupTableExport{suffix}",
        Trait.READ_ONLY,
        outputs="keys values",
        stateful=True,
        Tkeys=_KEYS,
        Tvalues=ARRAYS,
    )
    def export(
        table_handle: handle, /, *, Tkeys: DType, Tvalues: DType
    ) -> tuple[Tensor[Tkeys], Tensor[Tvalues]]:
        table = _table(table_handle).seen()
        table.check_dtypes(Tkeys, Tvalues)
        return table.export()

    @kernel(f"LookupTableSize{suffix}", Trait.READ_ONLY, outputs="size", stateful=True)
    def size(table_handle: handle, /) -> Tensor[np.int64]:
        return np.int64(len(_table(table_handle).seen().entries))

    @kernel(f"InitializeTable{suffix}", Trait.INITIALIZES, stateful=True, Tkey=_KEYS, Tval=ARRAYS)
    def initialize(table_handle: handle, keys: Tensor[Tkey], values: Tensor[Tval], /) -> None:
        check_rank(keys, 1, "keys")
        _fixed(table_handle).replace(keys, values)

    @kernel(
        f"InitializeTableFromTextFile{suffix}", Trait.INITIALIZES, Trait.READS_FILE, stateful=True
    )
    def initialize_from_text_file(
        table_handle: handle,
        filename: Tensor[bytes],
        /,
        *,
        key_index: int,
        value_index: int,
        vocab_size: int = -1,
        delimiter: bytes = b"\t",
        offset: int = 0,
        context: Context,
    ) -> None:
        fill_from_file(
            _fixed(table_handle),
            context,
            text(filename, "filename"),
            (key_index, value_index),
            vocab_size,
            delimiter,
            offset,
        )


_declare_form("", Ref[bytes])
_declare_form("V2", LookupTable)
