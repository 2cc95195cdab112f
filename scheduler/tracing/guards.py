"""Where a trace found each value, and the guard that looks there again at each call.

A source is a path from the function or its arguments, such as `self.layers[0].w`. It is not tied to
the objects on the way, so a new list of new layers is as good as the old one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from attrs import define, field

Path: TypeAlias = tuple[Hashable, ...]
# From the function and its arguments' leaves to the trace's inputs, or None if it doesn't fit them.
Guard: TypeAlias = Callable[[Any, Sequence[Any]], list[Any] | None]


@define(eq=False)
class Source:
    """How to reach one value from its parent's, and the tests that the value must pass.

    The expression and the tests are Python, in which `{1}` stands for a constant. `{0}` is the
    parent's value in the expression, and this source's own value in a test.
    """

    value: Any
    path: Path
    label: str  # The path as the user would write it.
    name: str | None  # The last variable or attribute on the path.
    parent: "Source | None"
    expression: str
    constant: Any = None
    is_original: bool = False  # Whether the trace is given the user's own object.
    is_trusted: bool = False  # Nobody changes a library's values, so they are not tested.
    tests: list[tuple[str, Any]] = field(factory=list)
    children: "list[Source]" = field(factory=list)

    def child(self, value: Any, expression: str, key: Any = None, label: str = "") -> "Source":
        """Add a source below this one. Its label is such as "[0]", ".w", "w", or empty."""
        name = label.lstrip(".") if label.lstrip(".").isidentifier() else self.name
        path = (*self.path, label or expression)
        is_added = not label or (label[0] in ".[(" and self.label)
        label = self.label + label if is_added else label.lstrip(".")
        source = Source(value, path, label, name, self, expression, key)
        source.is_original, source.is_trusted = self.is_original, self.is_trusted
        self.children.append(source)
        return source

    def require(self, test: str, constant: Any = None) -> None:
        if not self.is_trusted:
            self.tests.append((test, constant))

    def require_identity(self) -> None:
        self.require("{0} is {1}", self.value)


def write_guard(
    roots: Sequence[Source],
    aliases: Sequence[tuple[Source, Source]],
    distinct: Sequence[Source],
    inputs: Sequence[tuple[Source, Callable[[Any], Any] | None]],
) -> Guard:
    """Generate a guard. An input that is not a tensor comes with a function that converts it."""
    sources = list(roots)
    for source in sources:  # The list grows as it is read.
        sources += source.children
    needed = {source for source, *_ in inputs}.union(distinct, *aliases)
    for source in reversed(sources):
        if (source.tests or source in needed) and source.parent:
            needed |= {source, source.parent}
    names = {source: f"v{number}" for number, source in enumerate(sources)}
    constants: dict[str, Any] = {}

    def filled(expression: str, source: Source | None, constant: Any) -> str:
        """Fill in an expression. Its constant becomes a global, so no user's text is compiled."""
        constants[name := f"c{len(constants)}"] = constant
        return expression.format(names.get(source), name)  # type: ignore[arg-type]

    lines = []
    for source in (source for source in sources if source in needed or source.tests):
        expression = filled(source.expression, source.parent, source.constant)
        lines.append(f"{names[source]} = {expression}")
        if tests := [f"({filled(test, source, constant)})" for test, constant in source.tests]:
            lines.append(f"if not ({' and '.join(tests)}): return None")
    lines += (f"if {names[first]} is not {names[second]}: return None" for first, second in aliases)
    if len(distinct) > 1:
        ids = ", ".join(f"id({names[source]})" for source in distinct)
        lines.append(f"if len({{{ids}}}) != {len(distinct)}: return None")
    tensors = (filled("{1}({0})" if make else "{0}", source, make) for source, make in inputs)
    lines.append(f"return [{', '.join(tensors)}]")
    body = "".join(f"        {line}\n" for line in lines)
    text = f"def guard(function, leaves):\n    try:\n{body}    except Exception:\n        pass"
    exec(compile(text, "<trioflow guard>", "exec"), constants)
    guard: Guard = constants.pop("guard")  # Left there, it would make a cycle.
    return guard
