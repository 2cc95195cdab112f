"""An allocator for NumPy that counts a run's bytes in its account, and refuses too many.

It passes the work on to NumPy's own. Each block starts with its size and the account's epoch, so
that an array which outlives its run is not taken off the count of the account's next run.
"""

from enum import IntEnum

from scheduler.compiler.native.codegen.ir import ADDRESS, WORD, IrFunction, Pointer, Value

SMALL_RUN_BYTES = 1 << 20  # Such a run is never refused for what others hold.
_SIZE, _EPOCH, _HEADER_BYTES = 0, 1, 16
_MALLOC, _CALLOC, _REALLOC, _FREE = range(1, 5)  # Their places after an allocator's context.


class Field(IntEnum):
    """The words of an account."""

    DEFAULT = 0  # The address of NumPy's own allocator.
    EPOCH = 1
    HELD = 2
    LIMIT = 3
    TOTAL = 4  # The address of two words: what all the runs hold, and the limit on that.
    REFUSAL = 5


class Refusal(IntEnum):
    NONE = 0
    OWN_LIMIT = 1
    TOTAL_LIMIT = 2


def write_functions() -> list[IrFunction]:
    """malloc, calloc, realloc and free, as NumPy calls them, and then `reset`."""
    return [_malloc(), _calloc(), _realloc(), _free(), _reset()]


def _malloc() -> IrFunction:
    code = IrFunction(ADDRESS, WORD)
    account, size = code.parameters
    _require_room(account, size)
    _give(account, _delegate(account, _MALLOC, size + _HEADER_BYTES), size)
    return code


def _calloc() -> IrFunction:
    code = IrFunction(ADDRESS, WORD, WORD)
    account, count, each = code.parameters
    _require_room(account, size := count * each)
    _give(account, _delegate(account, _CALLOC, size + _HEADER_BYTES, code.constant(1)), size)
    return code


def _realloc() -> IrFunction:
    code = IrFunction(ADDRESS, WORD, WORD)
    account, data, size = code.parameters
    old = data.equals(0).choose(0, data - _HEADER_BYTES)
    _require_room(account, size)
    block = _delegate(account, _REALLOC, old, size + _HEADER_BYTES)
    with code.when(old.differs(0) & block.differs(0)):
        _take_off(account, block)
    _give(account, block, size)
    return code


def _free() -> IrFunction:
    code = IrFunction(ADDRESS, WORD, WORD)
    account, data, _ = code.parameters
    with code.when(data.differs(0)):
        _take_off(account, block := data - _HEADER_BYTES)
        _delegate(account, _FREE, block, (_words(block) + _SIZE).load() + _HEADER_BYTES)
    code.return_()
    return code


def _reset() -> IrFunction:
    """(account, limit, total): forget the arrays so far, and begin a new epoch."""
    code = IrFunction(ADDRESS, WORD, WORD)
    account, limit, total = code.parameters
    _field(account, Field.EPOCH).store(_field(account, Field.EPOCH).load() + 1)
    _count(account, -_field(account, Field.HELD).load())
    _field(account, Field.LIMIT).store(limit)
    _field(account, Field.TOTAL).store(total)
    _field(account, Field.REFUSAL).store(code.constant(Refusal.NONE))
    code.return_()
    return code


def _require_room(account: Value, size: Value) -> None:
    code, held = account.code, _field(account, Field.HELD).load()
    total = _words(_field(account, Field.TOTAL).load())
    is_past_total = (size > (total + 1).load() - total.load()) & (size > SMALL_RUN_BYTES - held)
    for refusal, is_refused in [
        (Refusal.OWN_LIMIT, size > _field(account, Field.LIMIT).load() - held),
        (Refusal.TOTAL_LIMIT, is_past_total),
    ]:
        with code.when(is_refused, rarely=True):
            _field(account, Field.REFUSAL).store(code.constant(refusal))
            code.return_(0)


def _give(account: Value, block: Value, size: Value) -> None:
    code = account.code
    with code.when(block.equals(0), rarely=True):
        code.return_(0)
    (_words(block) + _SIZE).store(size)
    (_words(block) + _EPOCH).store(_field(account, Field.EPOCH).load())
    _count(account, size)
    code.return_(block + _HEADER_BYTES)


def _take_off(account: Value, block: Value) -> None:
    header = _words(block)
    with account.code.when((header + _EPOCH).load().equals(_field(account, Field.EPOCH).load())):
        _count(account, -(header + _SIZE).load())


def _count(account: Value, size: Value) -> None:
    for word in (_field(account, Field.HELD), _words(_field(account, Field.TOTAL).load())):
        account.code.value(WORD, f"atomicrmw add {word.address}, {size} monotonic")


def _delegate(account: Value, place: int, *arguments: Value) -> Value:
    default = _words(_field(account, Field.DEFAULT).load())
    function = (default + place).load().convert("inttoptr", "ptr")
    return account.code.call(WORD, function, default.load(), *arguments)


def _field(account: Value, field: Field) -> Pointer:
    return Pointer(account, "i64") + field


def _words(address: Value) -> Pointer:
    return Pointer(address.convert("inttoptr", "ptr"), "i64")
