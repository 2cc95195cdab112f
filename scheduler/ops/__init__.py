"""Ops that need the runtime or the rendezvous. Importing this package declares them."""

from scheduler.ops import calls, deadness, gradient, transfers

__all__ = ["calls", "deadness", "gradient", "transfers"]
