"""`trioflow inspect`: what a model takes and gives, and what it needs in order to run."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import click

import scheduler
from scheduler.cli.functions import check_function_options, choose_function, function_options
from scheduler.cli.importing import import_ops
from scheduler.cli.options import device_options, model_argument, ops_option, tags_option
from scheduler.text import printable

if TYPE_CHECKING:
    from scheduler.functions.model import Model
    from scheduler.functions.requirements import Requirements
    from scheduler.graph.nodes import Node
    from scheduler.plans import Plan

_WIDTH = 100
_MAX_ENDS = 30  # Describing a likely output may take a walk over the whole graph.
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
# What a Saver, an optimizer and a variable leave unread is seldom what anyone wants.
_LEFTOVER = re.compile(r"(^|/)(save|gradients)(_\d+)?/|/(read|Read/ReadVariableOp|Assign)\Z")


def _svg(context: click.Context, _: click.Parameter, name: str | None) -> str | None:
    if name is not None and not name.lower().endswith(".svg"):
        raise click.BadParameter(f"{name!r:.80} does not end in .svg.")
    return name


@click.command()
@model_argument
@ops_option
@tags_option
@click.option("--plan", "prints_plan", is_flag=True, help="Print where each node runs, and why.")
@click.option("--picture", metavar="FILE.svg", callback=_svg, help="Draw that plan.")
@click.option("--source", "prints_source", is_flag=True, help="Print the generated Python.")
@device_options
@function_options
def inspect(
    path: str,
    ops: tuple[str, ...],
    tags: list[str],
    prints_plan: bool,
    picture: str | None,
    prints_source: bool,
    devices: list[str],
    threaded: bool,
    placement: Literal["auto"] | None,
    signature: str | None,
    feeds: list[str],
    fetches: list[str],
    targets: list[str],
) -> None:
    """Show a model's signatures, devices and ops, or its plan.

    MODEL is a SavedModel folder, or a GraphDef file. For each signature this lists every op that
    it needs and Trioflow lacks. For a GraphDef it shows the placeholders and the likely outputs.

    The options after --tags are about the plan of one function. That is compiled, and not run.
    """
    check_function_options(signature, feeds, fetches, targets)
    steers_plan = devices or threaded or placement or signature is not None or fetches or targets
    prints_plan = prints_plan or bool(steers_plan and not (picture or prints_source))
    import_ops(ops)
    model = scheduler.load(path, tags=tags or None)
    if not (prints_plan or picture or prints_source):
        reports = [_signature(model, name) for name in model.signatures] or [_graph(model)]
        print("\n\n".join("\n".join(map(printable, lines)) for lines in reports))
        return
    if not feeds and (fetches or targets):
        needed = model.subgraph([], fetches, targets).needed_nodes()
        feeds = sorted(node.name for node in needed if node.op in _PLACEHOLDERS and not node.inputs)
    function = choose_function(model, signature, feeds, fetches, targets)
    plan = _plan(function, devices, threaded, placement)
    if picture:
        plan.save(picture)
    if prints_plan:
        print(plan, end="\n\n" if prints_source else "\n")
    if prints_source:
        print(plan.source)


def _plan(function: scheduler.Function, names: list[str], threaded: bool, placement: Any) -> Plan:
    import trio

    from devices.device_set import device_named

    devices = [device_named(name, threaded=threaded) for name in names or ["CPU:0"]]

    async def instantiate() -> Plan:
        async with scheduler.open_runtime(devices) as runtime:
            return (await runtime.instantiate(function, placement=placement)).plan

    return trio.run(instantiate)


def _signature(model: Model, name: str) -> Iterator[str]:
    signature = model.signatures[name]
    yield f"signature {name}"
    optional = dict.fromkeys(signature.defaults, ", optional")
    inputs = {key: f"{spec}{optional.get(key, '')}" for key, spec in signature.inputs.items()}
    yield from _table("inputs", inputs)
    yield from _table("outputs", {key: str(spec) for key, spec in signature.outputs.items()})
    yield from _needs(signature.requirements())


def _graph(model: Model) -> Iterator[str]:
    from scheduler.functions.requirements import Requirements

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
    yield f"graph of {len(nodes)} nodes, with no signatures"
    yield from _table("placeholders (--input)", placeholders)
    yield from _table("likely outputs (--fetch)", describe([n for n in ends if is_output[n.name]]))
    if targets := [node for node in ends if not is_output[node.name]]:
        yield from _table("likely targets (--target)", describe(targets))
    yield from _needs(requirements)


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
    from scheduler.passes.check import advice_on

    yield from _paragraph("requested devices", sorted(map(str, requirements.devices)))
    yield from _paragraph("ops", (f"{op}({count})" for op, count in requirements.ops.items()))
    yield from _paragraph("unsupported ops", requirements.unsupported)
    for advice, ops in advice_on(requirements.unsupported).items():
        yield from _paragraph(", ".join(ops), [advice], indent="    ")


def _table(title: str, rows: Mapping[str, str]) -> Iterator[str]:
    yield f"  {title}:" if rows else f"  {title}: none"
    width = min(max(map(len, rows), default=0), _WIDTH // 2)
    for name, description in rows.items():
        yield f"    {name:{width}}  {description}"


def _paragraph(title: str, items: Iterable[str], indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        f"{indent}{printable(title)}: {printable(', '.join(items)) or 'none'}",
        _WIDTH,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
