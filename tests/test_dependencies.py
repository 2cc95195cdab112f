"""pyproject.toml declares what the source imports, each in the extra of the code that needs it."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = ("devices", "rendezvous", "scheduler")

# The code that may import each extra's distributions, by how its path begins.
USERS = {
    "data": ("scheduler/cli/scoring/", "scheduler/cli/tables/"),
    "gpu": "devices/gpu/",
    "image": "devices/kernels/image",
    "ray": "scheduler/cluster/",
    "serve": "scheduler/serving/",
    "text": "devices/kernels/text/",
}
# The distributions that are not named after the module that they install.
DISTRIBUTIONS = {
    "PIL": "pillow",
    "cupy": "cupy-cuda12x",
    "cupyx": "cupy-cuda12x",
    "farmhash": "cityhash",
    "google": "protobuf",
    "icu": "pyicu-wheels",
    "re2": "google-re2",
}
# The functions that import the module that a string names.
IMPORTERS = ("import_module", "importlib.import_module", "library")


def requirements(extra=None):
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return [Requirement(line) for line in lines]


def declared(extra=None):
    return {canonicalize_name(requirement.name) for requirement in requirements(extra)}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, level=0):
                yield module
            case ast.Call(function, [ast.Constant(name)]) if ast.unparse(function) in IMPORTERS:
                yield name


@pytest.fixture(scope="module")
def imports():
    """Each source file's path, with each distribution that it imports."""
    return {
        (path.relative_to(ROOT).as_posix(), canonicalize_name(DISTRIBUTIONS.get(top, top)))
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for module in imported_modules(path)
        if (top := module.partition(".")[0]) not in (*PACKAGES, *sys.stdlib_module_names)
    }


def test_whatever_is_imported_is_declared(imports):
    def available(path):
        extras = [extra for extra, users in USERS.items() if path.startswith(users)]
        return declared().union(*map(declared, extras))

    assert not {(path, name) for path, name in imports if name not in available(path)}


@pytest.mark.parametrize("extra", [None, *USERS])
def test_whatever_is_declared_is_imported_and_has_a_lower_bound(extra, imports):
    assert declared(extra) <= {name for _, name in imports}
    assert declared(extra) == {
        canonicalize_name(requirement.name)
        for requirement in requirements(extra)
        if any(bound.operator == ">=" for bound in requirement.specifier)
    }


def test_importing_leaves_the_hook_for_uncaught_exceptions_alone():
    script = """
import sys
import trio  # On some systems it replaces the hook itself.
before = sys.excepthook
from scheduler import *
import scheduler.cli, scheduler.serving, scheduler.testing
assert sys.excepthook is before
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
