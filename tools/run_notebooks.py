"""Run notebooks, each in a fresh kernel, and fail if a cell does.

Usage: python tools/run_notebooks.py [--write] [NOTEBOOK ...]    (by default, all in docs/notebooks)
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_CELL = 120
# Which mean nothing to a reader elsewhere.
LOCAL_PATHS = re.compile(
    "|".join(re.escape(f"{folder}/") for folder in [ROOT, sys.prefix, tempfile.gettempdir()])
)


def run(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        NotebookClient(
            notebook,
            timeout=SECONDS_PER_CELL,
            record_timing=False,
            coalesce_streams=True,
            resources={"metadata": {"path": path.parent}},
            config=Config(KernelManager=Config(transport="ipc", ip=f"{sockets}/kernel")),
        ).execute()
    return notebook


def write(notebook: nbformat.NotebookNode, path: Path) -> None:
    notebook.metadata.language_info = {"name": "python"}
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        text = output.get("text") or output.data.get("text/plain", "")
        if output.get("name") == "stderr" or LOCAL_PATHS.search(text):
            sys.exit(f"{path.name} shows a warning, or a path of this machine:\n{text}")
    nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="save the new outputs")
    parser.add_argument("notebooks", nargs="*", type=Path, metavar="NOTEBOOK")
    options = parser.parse_args()
    for path in options.notebooks or sorted(ROOT.glob("docs/notebooks/*.ipynb")):
        print(path.name, flush=True)
        notebook = run(path)
        if options.write:
            write(notebook, path)


if __name__ == "__main__":
    main()
