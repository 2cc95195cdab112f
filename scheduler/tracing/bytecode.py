"""What a function's bytecode shows: the names that it uses, and the blocks around a call."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_REBINDINGS = frozenset(
    f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "DEREF", "GLOBAL")
)
_ITEM_WRITES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_MUTATORS = frozenset(
    """add append appendleft clear discard extend fill insert pop popitem popleft remove reverse
    setdefault sort update""".split()
)


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # With its strings, which `match` and `getattr` take for names.
    imports: frozenset[str]
    lines: dict[str, int]  # Where each name is first used.
    written: dict[str, int]  # Where each is first rebound, or what it names is changed.


@lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_named(instruction: dis.Instruction) -> bool:
    """Whether it uses a global, an attribute, or a variable of an enclosing function."""
    is_a_cell = instruction.opname.endswith("_DEREF")
    return is_a_cell or instruction.opcode in dis.hasname


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _start(instruction: dis.Instruction) -> tuple[int, int | None]:
    return _line(instruction), instruction.positions and instruction.positions.col_offset


def names_in(code: CodeType) -> Names:
    """Not counting the functions inside it."""
    return _names_in(code, code.co_filename)  # Equal code may be of two files.


@lru_cache(1024)
def _names_in(code: CodeType, filename: str) -> Names:
    named = [*filter(_is_named, _instructions(code))]
    strings = (c for item in code.co_consts for c in (item if type(item) is tuple else (item,)))
    attributes = (i.argval for i in named if i.opname not in _GLOBALS and i.opcode in dis.hasname)
    return Names(
        frozenset(i.argval for i in named if i.opname in _GLOBALS),
        frozenset([*attributes, *(c for c in strings if type(c) is str and c.isidentifier())]),
        frozenset(i.argval for i in named if i.opname == "IMPORT_NAME"),
        {i.argval: _line(i) for i in reversed(named)},
        {i.argval: _line(i) for i in reversed([*_written(code)])},
    )


def _written(code: CodeType) -> Iterator[dis.Instruction]:
    latest: dict[object, dis.Instruction] = {}  # In `a.b[c.d]`, `a` and `b` start where it does.
    for before, instruction in pairwise(_instructions(code)):
        if instruction.opname.endswith("_DEREF") and instruction.argval not in code.co_freevars:
            continue  # It is the function's own variable.
        if instruction.opname in _REBINDINGS:
            yield instruction
        elif instruction.opname in _ITEM_WRITES and _start(instruction) in latest:
            yield latest[_start(instruction)]
        elif _is_named(instruction):
            if instruction.argval in _MUTATORS and _is_named(before):
                yield before
            latest[_start(instruction)] = instruction


def names_to_come(frame: FrameType) -> set[str]:
    """Those that a frame may use after the call that it is making."""
    instructions, start = _instructions(frame.f_code), frame.f_lasti
    for jump in reversed(instructions):
        if "JUMP_BACKWARD" in jump.opname and jump.offset > frame.f_lasti:
            start = min(start, jump.argval - 1)
    later = (i for i in instructions if i.offset > start and _is_named(i))
    return {instruction.argval for instruction in later}


def blocks_around(frame: FrameType) -> list[str]:
    """For each block that would see an exception from the frame's call, "with" or "try"."""
    return [*_blocks_around(frame.f_code, frame.f_lasti)] if frame.f_code.co_exceptiontable else []


@lru_cache(1024)
def _blocks_around(code: CodeType, offset: int) -> tuple[str, ...]:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    starts = {a.offset: (a.opname, b.opname) for a, b in pairwise(_instructions(code))}
    blocks = []
    # Each handler is itself covered by the next one out. Those that only tidy up don't count.
    while entry := next((e for e in entries if e.start <= offset < e.end), None):
        offset = entry.target
        first, second = starts.get(offset, ("", ""))
        if first == "PUSH_EXC_INFO":
            blocks.append("with" if second == "WITH_EXCEPT_START" else "try")
    return tuple(blocks)
