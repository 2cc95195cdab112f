"""Where Send meets Recv."""

from rendezvous.channel import Rendezvous
from rendezvous.keys import Key, route
from rendezvous.table import DEAD, NOTHING_YET, Table, TableStatistics, Waiter

__all__ = [
    "DEAD",
    "NOTHING_YET",
    "Key",
    "Rendezvous",
    "Table",
    "TableStatistics",
    "Waiter",
    "route",
]
