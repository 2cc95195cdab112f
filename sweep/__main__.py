"""The command: record the cases that the cache lacks, then check each one."""

import os
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sweep.cache import Cache, Outcome, Verdict
from sweep.checking import check

if TYPE_CHECKING:
    from sweep.recording import Cases

GROUPS = ("layers", "optimizers", "applications", "text", "ops", "fusions")

# The reference is TensorFlow's own CPU kernels: oneDNN and GPUs round differently.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_USE_LEGACY_KERAS": "1",  # Some of tf_keras's layers take tf.keras for their own package.
}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("-k", "pattern", default="", metavar="REGEX", help="Only cases whose names match.")
@click.option("--jit/--no-jit", default=True, help="Run as native code, or on NumPy alone.")
@click.option(
    "--renew", is_flag=True, help="Export again, as after a change of recipe or of Keras."
)
@click.option(
    "--cache",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".sweep_cache",
    show_default=True,
    help="Where the exports and TensorFlow's answers are kept.",
)
def main(groups: tuple[str, ...], pattern: str, jit: bool, renew: bool, folder: Path) -> None:
    """Export Keras's layers and models, tokenizers and other ops, and run each beside TensorFlow.

    The exit status is 1 if a case fails or has no recipe.
    """
    os.environ.update(ENVIRONMENT)
    counts: Counter[Verdict] = Counter()
    for group in groups or GROUPS:
        store = Cache(folder / group)
        for name in _recorded(group, store, pattern, renew):
            found = store.read(name)
            outcome = (
                found if isinstance(found, Outcome) else check(store.model(name), found, jit=jit)
            )
            counts[outcome.verdict] += 1
            if outcome.verdict is not Verdict.PASSED:
                cause = textwrap.shorten(outcome.cause, 400)
                click.echo(f"{group}/{name}: {outcome.verdict.value}. {cause}")
    summary = ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)
    click.echo(f"{counts.total()} cases: {summary}")
    sys.exit(bool(counts[Verdict.FAILED] or counts[Verdict.NO_RECIPE]))


def _recorded(group: str, store: Cache, pattern: str, renew: bool) -> Iterator[str]:
    """The chosen cases' names, each once the cache has it. A full cache needs no TensorFlow."""
    names = None if renew else store.names()
    if names is None:
        names = list(_cases(group))
        store.write_names(names)
    for name in filter(re.compile(pattern).search, names):
        if renew or not store.has(name):
            from sweep.recording import record

            store.write(name, record(name, _cases(group)[name], store.model(name)))
        yield name


@cache
def _cases(group: str) -> "Cases":
    return import_module(f"sweep.{group}").cases()


if __name__ == "__main__":
    main()
