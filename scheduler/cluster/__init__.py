"""Devices in other processes, each of which is a Ray actor.

The caller compiles a function once, and gives each worker the strands that run there. A run then
has a part in each process that it reaches. Starting a strand in another process, and sending a
value to one, are messages from one part to another.
"""

from scheduler.cluster.jobs import RayCluster

__all__ = ["RayCluster"]
