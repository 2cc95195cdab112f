"""A limit on runs, and the line of callers that wait for it."""

import trio

from scheduler.runtime.tickets import Ticket


class Slots:
    """A semaphore whose holder hands its slot straight to the first caller in line."""

    def __init__(self, count: int) -> None:
        self.free = count
        self.waiting = trio.lowlevel.ParkingLot()

    def take_at_once(self) -> bool:
        if has_one := self.free > 0:
            self.free -= 1
        return has_one

    async def wait(self, ticket: Ticket) -> None:
        """Get a slot. A call that gets one too late lets those behind it go first, once."""
        await self.waiting.park()
        if self.waiting and ticket.steps_back(self):
            self.give_back()
            await self.waiting.park()

    def give_back(self) -> None:
        if not (self.waiting and self.waiting.unpark()):
            self.free += 1
