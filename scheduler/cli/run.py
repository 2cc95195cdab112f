"""`trioflow run`: call a model once, from files or JSON, and write or print its results."""

from functools import partial
from os.path import realpath
from typing import Any

import click

import scheduler
from scheduler.cli.functions import choose_signature, fetch_option, signature_option, target_option
from scheduler.cli.importing import import_ops
from scheduler.cli.options import (
    cluster_option,
    device_options,
    jit_option,
    model_argument,
    ops_option,
    precision_option,
    tags_option,
    timeout_option,
)


def _by_name(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    sources = {}
    for text in given:
        name, _equals, source = text.partition("=")
        if not source:
            raise click.BadParameter(f"{text!r:.80} is not NAME=FILE or NAME=JSON.")
        if name in sources:
            raise click.BadParameter(f"the input {name!r} is given twice.")
        sources[name] = source
    return sources


@click.command()
@model_argument
@click.option(
    "--input",
    "sources",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_by_name,
    help="An input: a .npy, .npz or .json file, or JSON such as 'x=[[1,2]]'. Repeat for each.",
)
@click.option("--output", metavar="FILE", help="Write a .npz file, instead of printing JSON.")
@signature_option
@fetch_option
@target_option
@tags_option
@ops_option
@device_options
@cluster_option
@jit_option
@precision_option
@click.option(
    "--compare", is_flag=True, help="With --precision: run exactly too, and show the difference."
)
@click.option(
    "--trace",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False),
    help="Write a timeline, as .svg or as .json for Perfetto, and show the time by op.",
)
@timeout_option
def run(
    path: str,
    sources: dict[str, str],
    output: str | None,
    signature: str | None,
    fetches: list[str],
    targets: list[str],
    tags: list[str],
    ops: tuple[str, ...],
    compare: bool,
    trace: str | None,
    timeout: float | None,
    **options: Any,
) -> None:
    """Call a model, and print or save its results.

    MODEL is a SavedModel folder, or a GraphDef file. With --fetch or --target, which a GraphDef
    needs, inputs are named as the graph's tensors are.
    """
    from scheduler.cli.calling import ModelCall
    from scheduler.cli.comparing import difference
    from scheduler.cli.inputs import read_inputs
    from scheduler.cli.outputs import check_writable, print_results, save_results
    from scheduler.cli.supervisor import supervised

    if signature is not None and (fetches or targets):
        raise click.UsageError("Give either --signature, or --fetch and --target.")
    if compare and not options["precision"]:
        raise click.UsageError("--compare needs --precision.")
    if output is not None:
        check_writable(output)
        if trace is not None and realpath(trace) == realpath(output):
            raise click.UsageError("--trace and --output name the same file.")
    call = ModelCall(trace_to=trace, **options)
    try:
        with supervised(call, timeout) as announce:
            announce("loading the model")
            import_ops(ops)
            model = scheduler.load(path, tags=tags or None)
            announce("reading the inputs")
            if fetches or targets:
                subgraph = model.subgraph(sources, fetches, targets)
                specs = dict(zip(sources, subgraph.inputs.values(), strict=True))
                feeds = read_inputs(sources, specs).values()

                def evaluate(**options: Any) -> Any:
                    values = call.run(subgraph, feeds, {}, announce, **options)
                    return dict(zip(fetches, values, strict=True))

            else:
                function = choose_signature(model, signature, sources)
                sources = {k: v for k, v in sources.items() if k not in function.constants}
                inputs = read_inputs(sources, function.inputs, optional=function.defaults)
                evaluate = partial(call.run, function, (), inputs, announce)
            exact = evaluate(precision=None) if compare else {}
            results = evaluate()
        for name, right in exact.items():
            click.echo(f"{name!a}: {difference(results[name], right)}", err=True)
        if output is None:
            print_results(results)
        else:
            save_results(results, output)
    finally:
        call.save(call.timeline())
