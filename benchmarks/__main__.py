"""The command: `python -m benchmarks`."""

import json
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TextIO, TypeVar

import attrs
import click

from benchmarks.bench import Bench
from benchmarks.engines import ENGINES
from benchmarks.report import Table
from benchmarks.sections import SECTIONS
from benchmarks.system import cpu_model
from benchmarks.workloads import WORKLOADS

F = TypeVar("F", bound=Callable[..., Any])


def _subset_option(flag: str, what: str, choices: Collection[str]) -> Callable[[F], F]:
    listed = ", ".join(choices)

    def parse(_: click.Context, __: click.Parameter, given: str | None) -> list[str]:
        names = [] if given is None else given.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise click.BadParameter(f"{unknown[0]!r} is none of {listed}.")
        return [name for name in choices if name in names]

    return click.option(flag, metavar="A,B", callback=parse, help=f"{what}, of: {listed}.")


def _find_python(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    if given is None:
        return None
    if found := shutil.which(given):
        return str(Path(found).absolute())  # Not resolved: a venv's Python is a link out of it.
    raise click.BadParameter(f"{given!r} is not a program.")


_SECTIONS_HELP = "\n".join(f"  {name:<9} {module.__doc__}" for name, module in SECTIONS.items())


@click.command(
    context_settings={"max_content_width": 100},
    epilog=f"\b\nSections:\n{_SECTIONS_HELP}",
)
@_subset_option("--only", "The workloads of the speed section", WORKLOADS)
@_subset_option("--engines", "The engines", ENGINES)
@_subset_option("--sections", "The sections (with --only, just speed unless given)", SECTIONS)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    help="How many to take the best of. The sections from memory on take one or two.",
)
@click.option(
    "--peers",
    metavar="PYTHON",
    callback=_find_python,
    help="A Python that has what benchmarks/peers.txt lists. By default, a venv that this "
    "command makes in benchmarks/.peers.",
)
@click.option(
    "--text-peers",
    metavar="PYTHON",
    callback=_find_python,
    help="The same for the text section, with benchmarks/text/peers.txt.",
)
@click.option(
    "--models",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A suite for the models section, in the format that benchmarks/suite describes.",
)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path(__file__).parent / ".cache",
    help="Where workloads are kept; benchmarks/.cache by default. Delete one to rebuild it.",
)
@click.option(
    "--json",
    "json_file",
    type=click.File("w", lazy=False),
    help="Also save the results here, with the figure of every round.",
)
def main(
    only: list[str],
    engines: list[str],
    sections: list[str],
    rounds: int,
    peers: str | None,
    text_peers: str | None,
    models: Path | None,
    cache: Path,
    json_file: TextIO | None,
) -> None:
    """Time Trioflow beside TensorFlow, ONNX Runtime and OpenVINO, and print Markdown.

    Run it on a quiet Linux machine, from the repository's root, with Trioflow installed. The first
    run installs the peers and has TensorFlow write the workloads, as SavedModels.

    Every engine loads the same file, in a process of its own with four CPU devices, and takes and
    gives NumPy arrays. A figure is the median time of a warm call, with inputs that vary and
    answers that are checked. Engines take turns, and each one's best round counts.

    \b
    For a quick look at one workload:
      python -m benchmarks --only mlp --engines trioflow,tf.function --rounds 1
    """
    if "models" in sections and not models:
        raise click.UsageError("The models section needs --models FILE.")
    bench = Bench(
        only or [*WORKLOADS], engines or [*ENGINES], rounds, cache, peers, models, text_peers
    )
    cpu, cores, versions = cpu_model(), len(os.sched_getaffinity(0)), bench.versions()
    click.echo(f"- Machine: {cpu}, {cores} cores")
    for side, packages in versions.items():
        click.echo(f"- {side}: {', '.join(' '.join(package) for package in packages.items())}")

    tables: dict[str, list[Table]] = {}
    for name in sections or (["speed"] if only else SECTIONS):
        click.echo(f"Measuring {name}", err=True)
        tables[name] = SECTIONS[name].measure(bench)
        for table in tables[name]:
            click.echo(f"\n{table.markdown()}")

    if json_file:
        results = {"cpu": cpu, "cores": cores, "versions": versions, "sections": tables}
        json.dump(results, json_file, default=attrs.asdict, indent=1)


if __name__ == "__main__":
    main()
