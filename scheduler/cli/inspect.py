"""`trioflow inspect`: what a model takes and gives, and what it needs in order to run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import click

import scheduler
from scheduler.cli.functions import check_function_options, choose_function, function_options
from scheduler.cli.importing import import_ops
from scheduler.cli.options import device_options, model_argument, ops_option, tags_option

if TYPE_CHECKING:
    from scheduler.plans import Plan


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
    """Show a model's functions, variables and problems, or its plan.

    MODEL is a SavedModel folder, or a GraphDef file. For each signature and saved function this
    lists the ops that Trioflow lacks, or else compiles it and restores its variables. For a
    GraphDef it shows the placeholders and the likely outputs.

    The options after --tags are about the plan of one function. That is compiled, and not run.
    """
    from scheduler.cli.report import report, with_placeholders_fed

    check_function_options(signature, feeds, fetches, targets)
    steers_plan = devices or threaded or placement or signature is not None or fetches or targets
    prints_plan = prints_plan or bool(steers_plan and not (picture or prints_source))
    import_ops(ops)
    model = scheduler.load(path, tags=tags or None)
    if not (prints_plan or picture or prints_source):
        print(report(model))
        return
    if not feeds and (fetches or targets):
        feeds = [*with_placeholders_fed(model, fetches, targets).inputs]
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
