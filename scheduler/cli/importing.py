"""`--ops`: import the modules in which the user supplies ops to loaded graphs."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import click


def import_ops(names: Iterable[str]) -> None:
    for name in names:
        try:
            if name.endswith(".py"):
                _import_file(Path(name).resolve())
            else:
                sys.path.append(str(Path.cwd()))
                importlib.import_module(name)
        except (Exception, SystemExit) as failure:
            cause = f"{type(failure).__name__}: {failure}{_users_line(failure)}"
            raise click.ClickException(f"Cannot import --ops {name!r}. {cause}") from None


def _import_file(path: Path) -> None:
    """Run a file as a module. It may import its neighbours, as a script may."""
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"_ops_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    finally:
        # A cluster's workers could not import it by this name. Unlisted, it is sent by value.
        del sys.modules[spec.name]


def _users_line(failure: BaseException) -> str:
    frames = traceback.extract_tb(failure.__traceback__)
    lines = (f" [from {f.filename}:{f.lineno}]" for f in frames if f.name == "<module>")
    return next(lines, "")
