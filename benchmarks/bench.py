"""What the command was asked for, and what its sections share: the peers and the workloads."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import click
from attrs import define

from benchmarks.engines import OURS, PEERS, VARIANTS
from benchmarks.processes import ROOT, EngineProcess, environment
from benchmarks.rounds import Reading

PEERS_VENV = ROOT / "benchmarks" / ".peers"
PEERS_REQUIREMENTS = ROOT / "benchmarks" / "peers.txt"
TEXT_VENV = ROOT / "benchmarks" / ".text_peers"
TEXT_REQUIREMENTS = ROOT / "benchmarks" / "text" / "peers.txt"
OPENVINO = "openvino==2026.5.0"

OUR_PACKAGES = ("trioflow", "numpy", "scipy", "trio", "llvmlite")
PEER_PACKAGES = ("tensorflow", "keras", "onnxruntime", "openvino", "tf2onnx", "numpy")

_PRINT_VERSIONS = """
import importlib.metadata, json, platform
packages = {package.name: package.version for package in importlib.metadata.distributions()}
print(json.dumps({"Python": platform.python_version(), **packages}))
"""


@define(slots=False)
class Bench:
    workloads: Sequence[str]
    engines: Sequence[str]
    rounds: int
    cache: Path
    given_peers: str | None
    models: Path | None
    given_text_peers: str | None = None

    def picked(self, engines: Iterable[str]) -> list[str]:
        return [engine for engine in engines if engine in self.engines]

    def build(self, *workloads: str) -> list[Path]:
        """The workloads' folders. Those that the cache lacks are built first."""
        if missing := [name for name in workloads if not (self.cache / name).exists()]:
            self.cache.mkdir(parents=True, exist_ok=True)
            run(self.peers, "-m", "benchmarks.workloads", self.cache, *missing)
        return [self.cache / name for name in workloads]

    def process(
        self, engine: str, extra: Mapping[str, str] | None = None, package: str = "engines"
    ) -> EngineProcess:
        is_ours = engine in OURS or (engine in VARIANTS and VARIANTS[engine].module == "trioflow")
        python = sys.executable if is_ours else self.peers
        return EngineProcess([python, "-m", f"benchmarks.{package}", engine], extra)

    def fresh_turn(
        self, engine: str, folder: Path, extra: Mapping[str, str] | None = None
    ) -> Reading:
        """A turn in a new process, so that its time to a first answer and its peak cover all."""
        with self.process(engine, extra) as process:
            return process.turn(folder)

    def versions(self) -> dict[str, dict[str, str]]:
        versions = {"Trioflow": _versions(sys.executable, OUR_PACKAGES)}
        if self.picked(PEERS):
            versions["Peers"] = _versions(self.peers, PEER_PACKAGES)
        return versions

    @cached_property
    def peers(self) -> str:
        """The peers' Python, which is installed only once something needs it."""
        # OpenVINO comes without its dependencies, which leaves its telemetry out.
        return self.given_peers or _install(PEERS_VENV, PEERS_REQUIREMENTS, OPENVINO)

    @cached_property
    def text_peers(self) -> str:
        """The Python that has TensorFlow Text and KerasHub."""
        return self.given_text_peers or _install(TEXT_VENV, TEXT_REQUIREMENTS)


def _install(venv: Path, requirements: Path, without_dependencies: str = "") -> str:
    python = venv / "bin" / "python"
    installed, wanted = venv / requirements.name, requirements.read_text() + without_dependencies
    if not installed.exists() or installed.read_text() != wanted:
        click.echo(f"Installing the peers in {venv}", err=True)
        run(sys.executable, "-m", "venv", venv)
        run(python, "-m", "pip", "install", "--quiet", "--requirement", requirements)
        if without_dependencies:
            run(python, "-m", "pip", "install", "--quiet", "--no-deps", without_dependencies)
        installed.write_text(wanted)
    return str(python)


def _versions(python: str, packages: Iterable[str]) -> dict[str, str]:
    found = json.loads(run(python, "-c", _PRINT_VERSIONS))
    return {name: found[name] for name in ("Python", *packages) if name in found}


def run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment())
    if done.returncode:
        raise click.ClickException(f"This failed: {' '.join(map(str, command))}")
    return done.stdout
