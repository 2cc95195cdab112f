"""What `trioflow inspect` says of a model: its functions, their needs, and what is wrong."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import trio

import scheduler
from devices.errors import Error
from scheduler.api.runtime import process_of
from scheduler.functions.model import Model
from scheduler.functions.model_function import ModelFunction
from scheduler.functions.requirements import Requirements
from scheduler.functions.saved_trace import SavedTrace
from scheduler.functions.subgraph import Subgraph
from scheduler.graph.nodes import Node
from scheduler.passes.check import advice_on
from scheduler.runtime.readiness import Readiness
from scheduler.text import printable

_WIDTH = 100
_MAX_ENDS = 30  # Describing a likely output may take a walk over the whole graph.
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
# What a Saver, an optimizer and a variable leave unread is seldom what anyone wants.
_LEFTOVER = re.compile(r"(^|/)(save|gradients)(_\d+)?/|/(read|Read/ReadVariableOp|Assign)\Z")


def report(model: Model) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in trio.run(_sections, model))


async def _sections(model: Model) -> list[list[str]]:
    async with scheduler.open_runtime() as runtime:
        readiness, sections = Readiness(process_of(runtime)), []
        for name, signature in model.signatures.items():
            sections.append([*_signature(model, name), *await _checked(readiness, signature)])
        sections += await _functions(readiness, model)
        sections = sections or [await _graph(readiness, model)]
    try:
        specs = {name: str(variable.spec) for name, variable in model.variables.items()}
    except Error as error:
        return [*sections, _paragraph("variables: problem", [str(error)], indent="")]
    return [*sections, [*_table("variables", specs, indent="")]] if specs else sections


async def _checked(readiness: Readiness, function: ModelFunction) -> list[str]:
    """A function's needs, and whatever else keeps it from running."""
    try:
        requirements = function.requirements()
    except Error as error:
        return _problem(str(error))
    problem = None if requirements.unsupported else await readiness.problem_of(function)
    return [*_needs(requirements), *_problem(problem)]


def _problem(problem: str | None) -> list[str]:
    return _paragraph("problem", [problem]) if problem else []


async def _functions(readiness: Readiness, model: Model) -> list[list[str]]:
    """A section for each trace of each saved function."""
    try:
        names = list(model.functions)
    except Error as error:
        return [["functions", *_problem(str(error))]]
    sections = []
    for name in names:
        try:
            traces = model.functions[name].traces
        except Error as error:
            sections.append([f"function {name}", *_problem(str(error))])
        else:
            sections += [[*_trace(trace), *await _checked(readiness, trace)] for trace in traces]
    return sections


def _trace(trace: SavedTrace) -> Iterator[str]:
    yield f"function {trace}"
    for title, specs in (("inputs", trace.inputs), ("outputs", trace.outputs)):
        yield from _table(title, {key: str(spec) for key, spec in specs.items()})


def with_placeholders_fed(model: Model, fetches: list[str], targets: list[str]) -> Subgraph:
    needed = model.subgraph([], fetches, targets).needed_nodes()
    feeds = sorted(node.name for node in needed if node.op in _PLACEHOLDERS and not node.inputs)
    return model.subgraph(feeds, fetches, targets)


def _signature(model: Model, name: str) -> Iterator[str]:
    signature = model.signatures[name]
    yield f"signature {name}"
    optional = dict.fromkeys(signature.defaults, ", optional")
    inputs = {key: f"{spec}{optional.get(key, '')}" for key, spec in signature.inputs.items()}
    yield from _table("inputs", inputs)
    yield from _table("outputs", {key: str(spec) for key, spec in signature.outputs.items()})


async def _graph(readiness: Readiness, model: Model) -> list[str]:
    nodes = model.definition.nodes
    requirements = Requirements.of(nodes, model.bodies)
    ends = _ends(nodes)
    is_output = {node.name: _has_value(node, model) for node in ends}

    def describe(ends: Sequence[Node]) -> dict[str, str]:
        rows = {node.name: node.op for node in ends[:_MAX_ENDS]}
        for name in rows if requirements.unsupported else ():
            if unsupported := model.subgraph([], [], [name]).requirements().unsupported:
                rows[name] += f", needs unsupported {', '.join(unsupported)}"
        return rows | ({"...": f"and {len(ends) - len(rows)} more"} if ends[_MAX_ENDS:] else {})

    placeholders = {n.name: _placeholder(n, model) for n in nodes if n.op in _PLACEHOLDERS}
    outputs = [node for node in ends if is_output[node.name]]
    targets = [node for node in ends if not is_output[node.name]]
    shown = {n.name: is_output[n.name] for n in (*outputs[:_MAX_ENDS], *targets[:_MAX_ENDS])}
    return [
        f"graph of {len(nodes)} nodes, with no signatures",
        *_table("placeholders (--input)", placeholders),
        *_table("likely outputs (--fetch)", describe(outputs)),
        *(_table("likely targets (--target)", describe(targets)) if targets else ()),
        *_needs(requirements),
        *await _problems_of_ends(readiness, model, shown),
    ]


async def _problems_of_ends(
    readiness: Readiness, model: Model, ends: Mapping[str, bool]
) -> list[str]:
    """Each problem once, with the nodes that have it. Those with unsupported ops are left out.

    `ends` says of each node whether it has a value.
    """
    having: dict[str, list[str]] = {}
    for name, has_value in ends.items():
        try:
            function = with_placeholders_fed(model, [name] if has_value else [], [name])
            is_supported = not function.requirements().unsupported
            problem = await readiness.problem_of(function) if is_supported else None
        except Error as error:
            problem = str(error)
        if problem:
            having.setdefault(problem, []).append(name)
    titles = {problem: f"problem of {', '.join(names)}" for problem, names in having.items()}
    return [line for problem, title in titles.items() for line in _paragraph(title, [problem])]


def _placeholder(node: Node, model: Model) -> str:
    (spec,) = model.subgraph([node.name], []).inputs.values()
    return f"{spec}, optional" if node.inputs else str(spec)


def _ends(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that depend on others, and on which none depends."""
    needed = {name for node in nodes for name in node.predecessors}
    ends = [node for node in nodes if node.predecessors and node.name not in needed]
    return [n for n in ends if n.op not in _PLACEHOLDERS and not _LEFTOVER.search(n.name)] or ends


def _has_value(node: Node, model: Model) -> bool:
    declared = model.bodies.outputs_of(node)
    return declared is None or bool(declared[0])


def _needs(requirements: Requirements) -> Iterator[str]:
    yield from _paragraph("requested devices", sorted(map(str, requirements.devices)))
    yield from _paragraph("ops", (f"{op}({count})" for op, count in requirements.ops.items()))
    yield from _paragraph("unsupported ops", requirements.unsupported)
    for advice, ops in advice_on(requirements.unsupported).items():
        yield from _paragraph(", ".join(ops), [advice], indent="    ")


def _table(title: str, rows: Mapping[str, str], indent: str = "  ") -> Iterator[str]:
    yield f"{indent}{title}:" if rows else f"{indent}{title}: none"
    width = min(max(map(len, rows), default=0), _WIDTH // 2)
    for name, description in rows.items():
        yield f"{indent}  {name:{width}}  {description}"


def _paragraph(title: str, items: Iterable[str], indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        f"{indent}{printable(title)}: {printable(', '.join(items)) or 'none'}",
        _WIDTH,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
