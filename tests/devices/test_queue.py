"""A device's queue, against a plain model: one list of (job, is it fresh)."""

from attrs import define, frozen
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from devices.queue import OVERDUE, TaskQueue

SECONDS = {"quick": 0.002, "slow": 0.5, "as slow": 0.6, OVERDUE: 0.001}


@frozen
class Ticket:
    place: int
    fresh_place: int
    line: str

    @property
    def seconds(self):
        return SECONDS[self.line]


@define(eq=False)
class Job:
    ticket: Ticket


places = st.integers(0, 5)


class QueueAgainstAList(RuleBasedStateMachine):
    jobs = Bundle("jobs")

    def __init__(self):
        super().__init__()
        self.queue, self.model = TaskQueue(), []

    def waiting(self, fresh):
        return [job for job, is_fresh in self.model if is_fresh == fresh]

    @rule(
        target=jobs,
        ticket=st.builds(Ticket, places, places, st.sampled_from([*SECONDS])),
        fresh=st.booleans(),
    )
    def put(self, ticket, fresh):
        self.queue.put(job := Job(ticket), fresh=fresh)
        self.model.append((job, fresh))
        return job

    @rule()
    def take_fresh(self):
        if jobs := self.waiting(True):
            first = min(jobs, key=lambda job: job.ticket.fresh_place)
            assert self.queue.take(fresh=True) is first
            self.model.remove((first, True))

    @rule(turn=st.sampled_from([0, 1, 2, 9, 19, 21]))
    def take_spent(self, turn):
        if jobs := self.waiting(False):
            wants_overdue = turn in (9, 19)
            jobs = [job for job in jobs if (job.ticket.line is OVERDUE) == wants_overdue] or jobs
            if turn % 2:
                jobs = [job for job in jobs if job.ticket.line == "quick"] or jobs
            first = min(jobs, key=lambda job: job.ticket.place)
            assert self.queue.take(fresh=False, turn=turn) is first
            self.model.remove((first, False))

    @rule(job=jobs)
    def discard(self, job):
        self.queue.discard(job)
        self.model = [entry for entry in self.model if entry[0] is not job]

    @invariant()
    def agrees(self):
        assert len(self.queue) == len(self.model)
        assert all(list(self.queue.jobs(fresh=f)) == self.waiting(f) for f in (True, False))


TestQueue = QueueAgainstAList.TestCase


def test_jobs_that_are_discarded_behind_one_that_stays_take_no_memory():
    queue = TaskQueue()
    queue.put(Job(Ticket(0, 0, "slow")), fresh=False)
    for place in range(1, 1000):
        queue.put(job := Job(Ticket(place, place, "slow")), fresh=False)
        queue.discard(job)
    assert len(queue._lines["slow"]) <= 3
