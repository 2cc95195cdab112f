"""What a function's bytecode shows: the names that it uses, and the blocks around a call."""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_REBINDINGS = frozenset(
    f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "DEREF", "GLOBAL")
)
_ITEM_WRITES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_MUTATORS = frozenset(
    """add append appendleft clear discard extend fill insert pop popitem popleft remove reverse
    setdefault sort update""".split()
)
# These functions mutate their first argument.
_FILLERS = frozenset({"at", "copyto", "put", "putmask", "shuffle"})
_BUILT_IN_METHODS = frozenset().union(*map(dir, (bytes, dict, list, set, str, np.ndarray)))
# These instructions pass on the value that the latest name gave.
_PASSING = frozenset({"EXTENDED_ARG", "FOR_ITER", "GET_ITER", "PUSH_NULL"})
_BROAD_ERRORS = frozenset({"AttributeError", "BaseException", "Exception", "TypeError"})
_WORD = re.compile(r"[^\W\d]\w*")


class Names(NamedTuple):
    """The names that one code object uses, and how."""

    globals: frozenset[str]
    attributes: frozenset[str]  # With the words in its strings, which `getattr` may take for names.
    imports: frozenset[str]
    lines: dict[str, int]  # Where each name is first used.
    written: dict[str, int]  # Where each is first rebound, or what it names is changed.
    operations: frozenset[str]
    # Whether it could tell a traced number or string from a concrete one, and raise no error.
    needs_concrete_values: bool


@lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _is_named(instruction: dis.Instruction) -> bool:
    """Whether an instruction uses a global, an attribute, or an enclosing function's variable."""
    is_a_cell = instruction.opname.endswith("_DEREF")
    return is_a_cell or instruction.opcode in dis.hasname


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _start(instruction: dis.Instruction) -> tuple[int, int | None]:
    return _line(instruction), instruction.positions and instruction.positions.col_offset


def names_in(code: CodeType) -> Names:
    """The names that a function uses, without those of the functions inside it."""
    return _names_in(code, code.co_filename)  # Equal code may be of two files.


@lru_cache(1024)
def _names_in(code: CodeType, filename: str) -> Names:
    named = [*filter(_is_named, _instructions(code))]
    strings = (c for item in code.co_consts for c in (item if type(item) is tuple else (item,)))
    attributes = (i.argval for i in named if i.opname not in _GLOBALS and i.opcode in dis.hasname)
    return Names(
        frozenset(i.argval for i in named if i.opname in _GLOBALS),
        frozenset([*attributes, *(word for c in strings for word in _names_in_text(c))]),
        frozenset(i.argval for i in named if i.opname == "IMPORT_NAME"),
        {i.argval: _line(i) for i in reversed(named)},
        dict(reversed([*_written(code)])),
        frozenset(i.opname for i in _instructions(code)),
        _catches_misuse(_instructions(code)) or _asks_if_a_result_is_true(code),
    )


def _names_in_text(constant: object) -> list[str]:
    """The words of a string that may name attributes, as "optimizer.rate" and "{0.rate}" do."""
    is_a_path = type(constant) is str and ("{" in constant or " " not in constant)
    return _WORD.findall(str(constant)) if is_a_path else []


def _catches_misuse(instructions: list[dis.Instruction]) -> bool:
    """Whether an `except` would take the TypeError that C code raises for a tracer."""
    classes: set[object] = set()
    for before, instruction in pairwise(instructions):
        if instruction.opname == "CHECK_EXC_MATCH" and not classes.isdisjoint(_BROAD_ERRORS):
            return True
        if (before.opname, instruction.opname) == ("PUSH_EXC_INFO", "POP_TOP"):  # A bare `except`.
            return True
        classes = classes | {instruction.argval} if instruction.opname in _GLOBALS else classes
        classes = set() if instruction.opname == "PUSH_EXC_INFO" else classes
    return False


def _asks_if_a_result_is_true(code: CodeType) -> bool:
    """Whether code has a test like `(n > 0) is True`. Arguments and attributes are plain bools."""
    steps, arguments = _instructions(code), code.co_varnames[: code.co_argcount]
    return any(
        test.opname == "IS_OP"
        and type(constant.argval) is bool
        and (value.opname == "COMPARE_OP" or (_is_local(value) and value.argval not in arguments))
        for value, constant, test in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _is_local(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("LOAD_FAST")


def _written(code: CodeType) -> Iterator[tuple[str, int]]:
    """The names that code rebinds or whose objects it mutates, each with the line.

    A write through a local variable counts for the name that the variable was set from.
    """
    latest: dict[object, str | None] = {}  # In `a.b[c.d]`, `a` and `b` start where it does.
    aliases: dict[str, str | None] = {}
    last: str | None = None  # The name that gave the value on top of the stack.
    is_filling = False
    for before, step in pairwise(_instructions(code)):
        name, value = step.opname, step.argval
        is_own_cell = name.endswith("_DEREF") and value not in code.co_freevars
        written = None
        if name in _REBINDINGS and not is_own_cell:
            written = value
        elif name in _ITEM_WRITES:
            written = latest.get(_start(step))
        elif name.startswith("STORE_FAST"):
            local = _locals(step)[0]
            if before.opname == "BINARY_OP" and before.argrepr.endswith("="):
                written = aliases.get(local)
            else:
                aliases[local] = last
        elif _is_local(step):
            last = latest[_start(step)] = aliases.get(_locals(step)[-1])
        elif _is_named(step) and not is_own_cell:
            written = last if value in _MUTATORS else None
            last = latest[_start(step)] = value
            is_filling |= value in _FILLERS
        elif name in ("KW_NAMES", "LOAD_CONST") and _ends_with_out(code.co_consts[step.arg or 0]):
            written = last
        elif name not in _PASSING:
            last = None
        if is_filling and last not in _FILLERS and not _is_followed(step, code):
            written, is_filling = last, False
        if written:
            yield written, _line(step)


class ArgumentUse(NamedTuple):
    """What code may do with what it is given, or with a part of that. Its `self` doesn't count."""

    changes: bool
    returns: bool


@lru_cache(1024)
def use_of_arguments(code: CodeType, *, is_cautious: bool) -> ArgumentUse:
    """A method whose result is dropped is a change. If cautious, so is any but a built-in one."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += sum(bool(code.co_flags & flag) for flag in (CO_VARARGS, CO_VARKEYWORDS))
    reached = set(code.co_varnames[:count]) - {"self", "cls"}  # With the variables set from them.
    starts: set[object] = set()  # Of the expressions that begin with such a variable.
    is_reached = False  # Whether the value on top of the stack came from one.
    changes = returns = False
    for before, step in pairwise([_instructions(code)[0], *_instructions(code)]):
        name = step.opname
        returns |= is_reached and name in ("RETURN_VALUE", "YIELD_VALUE")
        if name.startswith(("STORE_FAST", "STORE_DEREF")):
            reached.update(_locals(step) if is_reached else ())
        elif name not in _PASSING and name not in ("COPY", "KW_NAMES", "UNPACK_SEQUENCE"):
            if (_is_local(step) or name == "LOAD_DEREF") and not reached.isdisjoint(_locals(step)):
                starts.add(_start(step))
            is_held = is_reached and ("CALL" in name or name.startswith("BUILD"))
            is_reached = is_held or _start(step) in starts
        changes |= name == "POP_TOP" and "CALL" in before.opname and _start(before) in starts
        changes |= _start(step) in starts and _is_a_write(step, is_cautious)
        changes |= _is_named(step) and step.argval in (*_FILLERS, "delattr", "next", "setattr")
    return ArgumentUse(changes, returns)


def _is_a_write(step: dis.Instruction, is_cautious: bool) -> bool:
    if step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr):
        return step.argval in _MUTATORS or (is_cautious and step.argval not in _BUILT_IN_METHODS)
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_in_place or step.opname in _ITEM_WRITES or step.opname in _REBINDINGS


def _ends_with_out(keywords: object) -> bool:
    return type(keywords) is tuple and keywords[-1:] == ("out",)


def _is_followed(step: dis.Instruction, code: CodeType) -> bool:
    """Whether the next instruction takes an attribute of its value."""
    later = (i for i in _instructions(code) if i.offset > step.offset)
    return step.opname in _PASSING or next(later, step).opname == "LOAD_ATTR"


class IdentityTest(NamedTuple):
    """An `is`, or the test by which `match` tells a sequence or a mapping."""

    steps: int  # The number of instructions after which it has dropped its operands.
    is_for_none: bool
    uncounted: tuple[str, ...]  # Operands to which it holds no reference, as from Python 3.14.


@lru_cache(1024)
def identity_tests(code: CodeType) -> dict[int, IdentityTest]:
    """A function's identity tests, by their offsets."""
    if code.co_qualname.startswith("__create_fn__"):  # A dataclass only looks for its defaults.
        return {}
    tests, steps = {}, _instructions(code)
    for position, step in enumerate(steps):
        before = [i for i in steps[max(position - 3, 0) : position] if i.opname != "EXTENDED_ARG"]
        if step.opname == "IS_OP":
            is_for_none = before[-1].opname == "LOAD_CONST" and before[-1].argval is None
            tests[step.offset] = IdentityTest(1, is_for_none, _borrowed(before, 2))
        elif step.opname.startswith("POP_JUMP") and step.opname.endswith("_NONE"):
            tests[step.offset] = IdentityTest(1, True, _borrowed(before, 1))
            if steps[position - 1].opname == "EXTENDED_ARG":  # Python 3.11 shows only this one.
                tests[steps[position - 1].offset] = tests[step.offset]
        elif step.opname in ("MATCH_MAPPING", "MATCH_SEQUENCE"):
            tests[step.offset] = IdentityTest(3, False, _borrowed(before, 1))
    return tests


def _borrowed(before: list[dis.Instruction], operands: int) -> tuple[str, ...]:
    """The local variables among the last operands that were loaded with no new reference."""
    loaded: list[str | None] = []
    for step in reversed(before):
        if step.opname.startswith("LOAD_FAST_BORROW"):
            loaded += reversed(_locals(step))
        elif step.opname in ("LOAD_CONST", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"):
            loaded.append(None)
        elif step.opname != "COPY":
            break
    return tuple(filter(None, loaded[:operands]))


def _locals(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _to_come(frame: FrameType) -> list[dis.Instruction]:
    """The instructions after the call that a frame is making, then those of a loop around it."""
    instructions, start = _instructions(frame.f_code), frame.f_lasti
    for jump in reversed(instructions):
        if "JUMP_BACKWARD" in jump.opname and jump.offset > frame.f_lasti:
            start = min(start, jump.argval - 1)
    later = (i for i in instructions if i.offset > start)
    return sorted(later, key=lambda instruction: instruction.offset <= frame.f_lasti)


def names_to_come(frame: FrameType) -> set[str]:
    """The names that a frame may use after the call that it is making."""
    return {instruction.argval for instruction in _to_come(frame) if _is_named(instruction)}


def values_to_come(frame: FrameType) -> list[object]:
    """The values of the variables that a frame, or a closure, may read after this call."""
    is_read: dict[str, bool] = {}
    for step in _to_come(frame):
        if "_FAST" in step.opname or step.opname.endswith("_DEREF"):
            verbs = re.findall("LOAD|STORE|DELETE", step.opname)
            for verb, name in zip(verbs, _locals(step), strict=False):
                is_read.setdefault(name, verb == "LOAD")
    cells = (*frame.f_code.co_cellvars, *frame.f_code.co_freevars)
    return [value for name, value in frame.f_locals.items() if is_read.get(name, name in cells)]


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
