"""The sections of the report, in order.

Each is a module with a one-line docstring, for the help, and `measure(bench) -> list[Table]`.
"""

from importlib import import_module

_NAMES = """speed int8 training nursery tracing functions waiting stages gradients models text
    startup load burst streams threads placement timeline serving stress cluster neighbours memory
    shapes leaks scaling deadline batching predict"""

SECTIONS = {name: import_module(f"benchmarks.sections.{name}") for name in _NAMES.split()}
