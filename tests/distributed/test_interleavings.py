"""The roll call's own code, in every order in which the ranks' threads can take their steps.

A thread's step is one call to the store, or its choice to bind or withdraw. To take a step, the thread's function is
run again from its start, gets the results of its earlier calls, makes one more, and is stopped at the next. A rank
that dies takes no more steps, so every state on the way is also that of a job with dead ranks.
"""

import json
import time
import types

import pytest

from ignite_trackers.distributed.roll_call import Request, RollCall
from ignite_trackers.distributed.store import Connection


class Stopped(BaseException):
    pass


class Replay:
    """Stands for the store, and for the rank's choice, in one run of a thread's function."""

    def __init__(self, shared, results, rank):
        self.shared, self.results, self.rank, self.calls, self.has_stepped = shared, results, rank, 0, False

    def _call(self, action):
        if self.calls == len(self.results):
            if self.has_stepped:
                raise Stopped
            self.results += (action(),)
            self.has_stepped = True
        self.calls += 1
        return self.results[self.calls - 1]

    def _put(self, key, value):
        self.shared[key] = value
        return value

    def setdefault(self, _, choice):
        return self._call(lambda: self.shared.setdefault(f"choice {self.rank}", choice))

    def set(self, key, value):
        self._call(lambda: bool(self._put(key, value)))

    def append(self, key, line):
        self._call(
            lambda: bool(self._put(key, b"".join(sorted([*self.shared.get(key, b"").splitlines(True), line.encode()]))))
        )

    def add(self, key, amount):
        return self._call(lambda: self._put(key, self.shared.get(key, 0) + amount))

    def compare_set(self, key, expected, value):
        return self._call(lambda: self.shared.get(key, b"-") if expected else self.shared.setdefault(key, value))

    def check(self, keys):
        return self._call(lambda: keys[0] in self.shared)

    def get(self, key):
        def read():
            if key not in self.shared:  # It blocks.
                raise Stopped
            return self.shared[key]

        return self._call(read)


def sender(call, connection):
    call.attend(connection)
    return "goes on" if call.verdict.obstacle else "launches"


def impatient_training(call, connection):
    """As when its patience ends, or Ctrl-C comes. If it is bound, it does what its sender learns."""
    if call.withdraw():
        return "goes on"
    call.call_off(connection)
    return "waits"


def explore(requests, call_class=RollCall, stored=None):
    """Gives what the ranks do in each state: "launches", "goes on", or None if they haven't decided, or wait."""
    threads = [(rank, function) for rank in range(len(requests)) for function in (sender, impatient_training)]
    requests = [request._replace(time=request.time or time.time()) for request in requests]
    start = (tuple(sorted((stored or {}).items())), tuple(((), None) for _ in threads))
    seen, waiting = {start}, [start]
    while waiting:
        shared, progress = waiting.pop()
        outcomes = [(rank, outcome) for (rank, _), (_, outcome) in zip(threads, progress, strict=True)]
        can_move = False
        for index, ((rank, function), (results, outcome)) in enumerate(zip(threads, progress, strict=True)):
            if outcome is None:
                replay = Replay(dict(shared), results, rank)
                call, connection = call_class("round", requests[rank], len(requests)), Connection.__new__(Connection)
                call._choice = connection.store = replay
                connection._is_own = True
                try:
                    mine = ((), function(call, connection))
                except Stopped:
                    mine = (replay.results, None)
                state = (tuple(sorted(replay.shared.items())), (*progress[:index], mine, *progress[index + 1 :]))
                can_move |= replay.has_stepped
                if state not in seen:
                    seen.add(state)
                    waiting.append(state)
        yield types.SimpleNamespace(outcomes=outcomes, is_final=not can_move)


def decisions_of(state):
    return {outcome for _, outcome in state.outcomes} & {"launches", "goes on"}


@pytest.mark.parametrize("size", [2, 3])
def test_all_ranks_launch_or_none_and_none_is_left_waiting(size):
    endings = set()
    for state in explore([Request(rank, "here", collectives={"0": [7]}) for rank in range(size)]):
        assert len(decisions_of(state)) <= 1
        if state.is_final:
            assert all(outcome for _, outcome in state.outcomes)
            endings |= decisions_of(state)
    assert endings == {"launches", "goes on"}


@pytest.mark.parametrize(
    "odd",
    [{"place": "there"}, {"obstacle": "a thread"}, {"collectives": {"0": [8]}}, {"collectives": {"0": [7], "1": [1]}}],
    ids=json.dumps,
)
def test_none_launches_if_one_stands_elsewhere(odd):
    usual = Request(0, "here", collectives={"0": [7], "1": [0]})
    assert not any("launches" in decisions_of(state) for state in explore([usual, usual._replace(member=1, **odd)]))


def test_the_search_finds_the_fault_of_a_rank_that_gives_up_alone():
    class Unbound(RollCall):
        def withdraw(self):
            return super().withdraw() or True

    assert any(len(decisions_of(state)) > 1 for state in explore([Request(0, "here"), Request(1, "here")], Unbound))


@pytest.mark.parametrize("member", [0, 1])
def test_what_a_killed_launch_has_left_in_the_store_makes_nobody_launch(member):
    stored = {"round/count": 1, "round/requests": json.dumps(Request(member, "here", time=1.0)).encode() + b"\n"}
    states = explore([Request(0, "here"), Request(1, "here")], stored=stored)
    assert not any("launches" in decisions_of(state) for state in states)
