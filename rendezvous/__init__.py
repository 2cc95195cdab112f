"""Where Send meets Recv."""

from rendezvous.channel import Rendezvous
from rendezvous.keys import Key, ends_of, route
from rendezvous.table import DEAD, NOTHING_YET, Table, TableStatistics, Waiter

__all__ = [
    "DEAD",
    "NOTHING_YET",
    "Key",
    "Rendezvous",
    "Table",
    "TableStatistics",
    "Waiter",
    "ends_of",
    "route",
]
