"""`trioflow predict`: call a model on each row of a table, and write a table of the results."""

import gc
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

import scheduler
from scheduler.cli.functions import (
    check_function_options,
    choose_signature,
    feed_option,
    fetch_option,
    signature_option,
)
from scheduler.cli.importing import import_ops
from scheduler.cli.options import (
    cluster_option,
    device_options,
    jit_option,
    model_argument,
    names_option,
    ops_option,
    precision_option,
    split_names,
    tags_option,
    timeout_option,
)
from scheduler.cli.table_formats import INPUT_FORMATS, OUTPUT_FORMATS, format_of
from scheduler.text import listed, printable


def _by_input(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, list[str]]:
    chosen = {}
    for text in given:
        name, _, columns = text.partition("=")
        if not columns or name in chosen:
            raise click.BadParameter(f"{text!r:.80} is not NAME=COLUMN,... for a new NAME.")
        chosen[name] = split_names(context, option, (columns,))
    return chosen


def _encoding(context: click.Context, _: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(
            f"{name!r:.80} is no encoding, as cp1252 and utf-16 are."
        ) from None
    return name


@click.command()
@model_argument
@click.option("--input", "source", metavar="FILE", required=True, help="A table, or a folder.")
@click.option("--output", metavar="FILE", required=True, help="A .csv, .jsonl or .parquet file.")
@names_option("--keep", "kept", metavar="COLUMN", help="Columns to copy to the output, unchanged.")
@click.option(
    "--column",
    "chosen",
    metavar="NAME=COLUMN,...",
    multiple=True,
    callback=_by_input,
    help="The columns of an input or a feature. Default: the one of its name.",
)
@names_option("--select", "selected", metavar="OUTPUT", help="The outputs to write. Default: all.")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    metavar="ROWS",
    help="The rows in a call. Default: 1,024, or 32 for a deep network.",
)
@click.option("--input-format", type=click.Choice(INPUT_FORMATS), help="Default: by the suffix.")
@click.option("--output-format", type=click.Choice(OUTPUT_FORMATS), help="Default: by the suffix.")
@click.option(
    "--encoding", metavar="NAME", default="utf-8", callback=_encoding, help="Default: utf-8."
)
@click.option("--decimal", type=click.Choice([".", ","]), help="A CSV's decimal mark. Default: '.'")
@click.option(
    "--formulas",
    type=click.Choice(["escape", "keep"]),
    help="Put an apostrophe before all text that looks like a formula in a CSV, or before none.",
)
@signature_option
@feed_option
@fetch_option
@tags_option
@ops_option
@device_options
@cluster_option
@jit_option
@precision_option
@timeout_option
def predict(
    path: str,
    source: str,
    output: str,
    kept: list[str],
    chosen: dict[str, list[str]],
    selected: list[str],
    batch_size: int | None,
    input_format: str | None,
    output_format: str | None,
    encoding: str,
    decimal: str | None,
    formulas: str | None,
    signature: str | None,
    feeds: list[str],
    fetches: list[str],
    tags: list[str],
    ops: tuple[str, ...],
    timeout: float | None,
    **options: Any,
) -> None:
    """Call a model on each row of a table, and write the results as a table.

    The input is CSV, TSV, JSON Lines, Parquet, TFRecord, .npy or .npz, or a folder with a file for
    each row. Columns match inputs by name, or become Examples for a signature that takes those.
    """
    from devices.errors import missing_extra
    from scheduler.cli.calling import ModelCall
    from scheduler.cli.outputs import check_writable, writing
    from scheduler.cli.supervisor import supervised

    check_function_options(signature, feeds, fetches, [])
    if fetches and not feeds:
        raise click.UsageError("--fetch needs --feed, with the tensors that the columns give.")
    is_folder = Path(source).is_dir()
    input_format = (
        "folder" if is_folder else input_format or _format(source, "input", INPUT_FORMATS)
    )
    output_format = output_format or _format(output, "output", OUTPUT_FORMATS)
    _refuse_overwriting(Path(source), Path(output))
    check_writable(output)
    call = ModelCall(trace_to=None, **options)
    gc.freeze()  # So that a full collection needn't look through every module.
    click.get_current_context().call_on_close(gc.unfreeze)
    # The draft is opened before the fork, so that the supervisor can remove it too.
    with writing(Path(output)) as stream, supervised(call, timeout) as announce:
        announce("loading the model")
        try:
            from scheduler.cli.scoring.job import Job, Reading, Writing
        except ModuleNotFoundError as missing:
            raise missing_extra("trioflow predict needs", "data", missing) from None
        import_ops(ops)
        model = scheduler.load(path, tags=tags or None)
        function = model.subgraph(feeds, fetches) if fetches else choose_signature(model, signature)
        reading = Reading(Path(source), input_format, encoding, decimal, chosen)
        results = Writing(stream, output_format, kept, selected, formulas)
        job = Job(function, fetches, reading, results, batch_size, call.show)
        defaulted = call.use(function, job.run, announce)
    if defaulted:
        note = f"No column is named {listed(defaulted)}, so the model's defaults were used."
        click.echo(f"trioflow: {printable(note)}", err=True)


def _format(name: str, side: str, formats: Collection[str]) -> str:
    if (format := format_of(Path(name), formats)) is None:
        if side == "input" and not os.path.lexists(name):
            raise click.ClickException(f"Cannot read {name!r}: No such file or directory.")
        raise click.UsageError(
            f"The name {name!r} does not show its format. Give --{side}-format: {listed(formats)}."
        )
    return format


def _refuse_overwriting(source: Path, output: Path) -> None:
    if source.exists() and output.exists() and output.samefile(source):
        raise click.UsageError("--output is the same file as --input, which would be lost.")
    if source.is_dir() and Path(os.path.realpath(output)).is_relative_to(source.resolve()):
        raise click.UsageError("--output is inside the --input folder, whose every file is a row.")
