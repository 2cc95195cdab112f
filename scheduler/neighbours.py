"""Check that the packages which `scheduler` builds on are Trioflow's, and not the user's files."""

import sys
from importlib.util import find_spec
from pathlib import Path


def require_own(*packages: str) -> None:
    for name in packages:
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None) or getattr(find_spec(name), "origin", None)
        if file and Path(file).resolve().parents[1] != Path(__file__).resolve().parents[1]:
            raise ImportError(
                f"Trioflow has a package named {name!r}, but Python finds {file} first. Rename "
                "that file or its folder, or move it into a package of your own.",
                name=name,
                path=file,
            )
