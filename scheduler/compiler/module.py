"""A module of generated source: its globals, its text, and which node each line came from."""

import itertools
import keyword
import linecache
import math
import re
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from devices.dtypes import name_of
from rendezvous import DEAD
from scheduler.graph.names import Namer
from scheduler.graph.nodes import Node

Line = tuple[str, Node | None]

MAX_NAME_LENGTH = 32
RESERVED = (*keyword.kwlist, "DEAD", "run", "activation")

_INDENT = "    "
_WORD = re.compile("[A-Za-z0-9]+")
_serial_numbers = itertools.count(1)


def identifier(text: str) -> str:
    """A Python name that recalls a node's or a function's. Nothing else of the text survives."""
    name = "_".join(_WORD.findall("/".join(text[-200:].rsplit("/", 2)[-2:]))) or "value"
    if len(name) > MAX_NAME_LENGTH:
        tail = name[-MAX_NAME_LENGTH - 1 :]
        name = tail.partition("_")[2] or tail[1:]  # Whole words, if there are any.
    return name if name[0].isalpha() else f"n{name}"


class Excerpt(NamedTuple):
    """Some of a module's functions, and the other globals that they use."""

    functions: Sequence[tuple[str, Sequence[str], Sequence[Line]]]  # As `define` takes them.
    globals: Mapping[str, Any]


class Module:
    """Generated functions and their globals. Whoever runs one must keep the module alive.

    Globals begin with a capital and locals don't, so neither can hide the other.
    """

    def __init__(self) -> None:
        self.filename = f"<trioflow {next(_serial_numbers)}>"
        self._lines: list[str] = []
        self._nodes: list[Node | None] = []
        self._namer = Namer(RESERVED)
        self._bound: dict[Hashable, str] = {}
        self._bodies: dict[str, range] = {}  # Each function's, among the lines.
        self.globals: dict[str, Any] = {"DEAD": DEAD, "__builtins__": {}, "__nodes__": self._nodes}
        # With no modification time, linecache never looks for a file.
        linecache.cache[self.filename] = (0, None, self._lines, self.filename)
        weakref.finalize(self, linecache.cache.pop, self.filename, None)

    def __del__(self) -> None:
        # Functions and their globals are a cycle, which would keep weights alive past an unload.
        self.globals.clear()

    @property
    def source(self) -> str:
        return "".join(self._lines)

    def reserve(self, hint: str) -> str:
        name = identifier(hint)
        return self._namer.fresh(name[0].upper() + name[1:])

    def bind(self, hint: str, value: Any) -> str:
        """The name of a global that holds `value`."""
        key = (hint, id(value))
        if key not in self._bound:
            self._bound[key] = self.reserve(hint)
            self.globals[self._bound[key]] = value
        return self._bound[key]

    def expression(self, hint: str, value: Any) -> str:
        """`value` as a literal if it is a short plain one, and otherwise as a global."""
        if _is_literal(value) and len(text := ascii(value)) <= 60:
            return text
        return self.bind((name_of(value) if isinstance(value, np.dtype) else hint).upper(), value)

    def define(self, name: str, parameters: Iterable[str], body: Sequence[Line]) -> None:
        """Add a function. Each is compiled alone, which bounds the compiler's memory."""
        lines = [f"def {name}({', '.join(parameters)}):\n"]
        lines += (f"{_INDENT}{text}\n" for text, _ in body)
        exec(compile("".join(lines), self.filename, "exec"), self.globals)
        function = self.globals[name]
        function.__code__ = function.__code__.replace(co_firstlineno=len(self._lines) + 1)
        self._bodies[name] = range(len(self._lines) + 1, len(self._lines) + len(lines))
        self._lines += [*lines, "\n"]
        self._nodes += [None, *(node for _, node in body), None]

    def excerpt(self, roots: Iterable[str]) -> Excerpt:
        """Collect these functions, and all that they need."""
        functions, values = [], {}
        names = list(roots)
        seen = {"DEAD", *names}
        for name in names:  # The list grows as the loop goes.
            if name not in self._bodies:
                values[name] = self.globals[name]
                continue
            code = self.globals[name].__code__
            body = [(self._lines[i][len(_INDENT) : -1], self._nodes[i]) for i in self._bodies[name]]
            functions.append((name, code.co_varnames[: code.co_argcount], body))
            names += (new := [n for n in code.co_names if n in self.globals and n not in seen])
            seen.update(new)
        return Excerpt(functions, values)

    @staticmethod
    def from_excerpt(excerpt: Excerpt) -> "Module":
        module = Module()
        module.globals.update(excerpt.globals)
        for function in excerpt.functions:
            module.define(*function)
        return module


def node_at(frame: FrameType, line: int) -> Node | None:
    """The node that a frame is running, if the frame is of generated code."""
    nodes: list[Node | None] | None = frame.f_globals.get("__nodes__")
    return nodes[line - 1] if nodes else None


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in (bool, int, str, bytes) or (type(value) is float and math.isfinite(value))
