"""Our collective on the job's own group, among real gradients, with faults at every point of the roll call."""

import contextlib
import io
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import tqdm

from ignite_trackers import DistributedReducer, LoopEngine, TrackerError
from ignite_trackers.distributed import roll_call, store
from tests.distributed.training import set_patience, watch_collectives
from tests.support.engines import echo, reduced
from tests.support.processes import HAS_LIBUV, launch_ranks, needs_fully_shard, run_ranks

ITERATION = Events.ITERATION_COMPLETED
STEPS = 24


class Training:
    """At step n, rank r has the input and the loss n + 100 r. Each averaged gradient is checked."""

    def __init__(self, kind, **options):
        self.kind, self.rank, self.size = kind, dist.get_rank(), dist.get_world_size()
        self.layer = torch.nn.Linear(1, self.size, bias=False)
        if kind == "fully_shard":
            from torch.distributed.fsdp import fully_shard
            from torch.distributed.tensor import init_device_mesh

            self.model = fully_shard(self.layer, mesh=init_device_mesh("cpu", (self.size,)))
        else:
            self.model = DistributedDataParallel(self.layer)
        self.engine, self.reducer, self.windows = LoopEngine(), DistributedReducer(**options), []
        self.reducer.attach(self.engine, ITERATION)
        self.steps_of = [STEPS - 5 * (kind == "Join") * (rank % 2) for rank in range(self.size)]

    def mean_at(self, step, ranks=None):
        values = [step + 100 * rank for rank in ranks or range(self.size) if step <= self.steps_of[rank]]
        return sum(values) / len(values)

    def backward(self, step):
        accumulates = self.kind == "no_sync" and step % 2
        with self.model.no_sync() if accumulates else contextlib.nullcontext():
            self.model(torch.tensor([step + 100.0 * self.rank])).sum().backward()
        if not accumulates:
            gradient = self.layer.weight.grad
            expected = self.mean_at(step) + (self.kind == "no_sync") * self.mean_at(step - 1)
            found = (gradient.to_local() if self.kind == "fully_shard" else gradient).flatten().tolist()
            assert found == pytest.approx([expected] * len(found))
            self.model.zero_grad()

    def run(self, around_window=lambda step: contextlib.nullcontext()):
        with self.model.join(divide_by_initial_world_size=False) if self.kind == "Join" else contextlib.nullcontext():
            for step in range(1, self.steps_of[self.rank] + 1):
                self.engine.begin_step()
                self.backward(step)
                with around_window(step):
                    self.engine.end_step(step + 100.0 * self.rank)
                self.windows.append(self.reducer.result)
            self.engine.end_run()

    def check_means(self):
        """Gives how many windows lack a rank."""
        for step, means in enumerate(self.windows, 1):
            present = [rank for rank in range(self.size) if rank not in means.missing_ranks]
            assert (means.iteration, means.losses["loss"]) == (step, pytest.approx(self.mean_at(step, present)))
        return sum(means.partial for means in self.windows)


def before_each_store_call(fault):
    """`fault` gets the method's name and the key."""
    make = store.Connection.__init__

    class Faulty:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, method):
            return lambda key, *args: (
                fault(method, key[0] if method == "check" else key),
                getattr(self.inner, method)(key, *args),
            )[1]

    def make_faulty(connection, *args):
        make(connection, *args)
        connection.store = Faulty(connection.store)

    store.Connection.__init__ = make_faulty


@contextlib.contextmanager
def ctrl_c_in_the_roll_call(count, arrived):
    """At that many calls and returns after `hold` has begun to wait. The program catches it, and trains on."""
    events, is_inside, was_sent = itertools.count(), False, False

    def trace(frame, event, _):
        nonlocal is_inside, was_sent
        frame.f_trace_lines = False
        if frame.f_code is roll_call.RollCall.hold.__code__:
            is_inside = event == "call"
        elif (
            is_inside
            and not frame.f_code.co_flags & 0x20
            and frame.f_code.co_name != "__del__"
            and next(events) == count
        ):
            was_sent = True
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        yield
        assert not was_sent, "it was swallowed"
    except KeyboardInterrupt:
        arrived.append(count)
    finally:
        sys.settrace(None)


def with_delays(rank, kind, seed):
    rng, collectives, is_calm = random.Random(f"{seed} {rank}"), watch_collectives(), threading.Event()
    before_each_store_call(lambda *_: is_calm.is_set() or time.sleep(rng.choice([0] * 12 + [0.005, 0.06])))
    training = Training(kind)

    @contextlib.contextmanager
    def delayed(step):
        if 10 <= step <= 12:  # These are sure to be in step.
            is_calm.set()
            set_patience()
        else:
            is_calm.clear()
            set_patience(0.04)
            time.sleep(rng.choice([0, 0, 0, 0.03, 0.08]))
        yield

    training.run(delayed)
    return training.check_means(), [means.window.way for means in training.windows][:19], len(collectives)


@pytest.mark.parametrize("kind", ["DDP", "no_sync", "Join", pytest.param("fully_shard", marks=needs_fully_shard)])
@pytest.mark.parametrize(("size", "seed"), [(2, 0), (3, 1)])
def test_gradients_and_means_are_right_whatever_is_delayed(kind, size, seed):
    outcomes = run_ranks(with_delays, size, kind, seed, libuv=HAS_LIBUV and size == 3)
    partial, ways, collectives = outcomes[0].value
    assert outcomes == [((0, ways, collectives), [])] * size
    assert (partial, ways[9:12]) == (0, ["gloo"] * 3)
    assert "store, since the ranks are out of step" in ways


def with_ctrl_c(rank, kind, offset):
    arrived, collectives = [], watch_collectives()
    set_patience()
    training = Training(kind)
    training.run(lambda step: ctrl_c_in_the_roll_call(offset + 5 * step if step % 2 == rank else -1, arrived))
    training.check_means()
    return len(arrived) > 2, len(collectives) > 0


@pytest.mark.parametrize("kind", ["DDP", "no_sync", pytest.param("fully_shard", marks=needs_fully_shard)])
@pytest.mark.parametrize("offset", [-5, -3])
def test_ctrl_c_at_any_point_reaches_the_user_and_leaves_the_gradients_right(kind, offset):
    for (has_arrived, _), warned in run_ranks(with_ctrl_c, 2, kind, offset):
        assert (has_arrived, warned) == (True, [])


POINTS = ["check verdict", "append requests", "add count", "get ", "add released", "launch"]


def with_a_fault(rank, point, dies):
    """Rank 1 has it in the third window's roll call."""
    set_patience()
    method, _, key = point.partition(" ")
    is_due = threading.Event()

    def fault(*call):
        if is_due.is_set() and call[0] == method and call[1].endswith(key):
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("It is broken.")

    before_each_store_call(fault)
    watch_collectives(lambda _: fault("launch", ""))
    training = Training("DDP", timeout=2)
    if rank == 1:
        training.engine.add_event_handler(Events.ITERATION_STARTED(once=3), is_due.set)
    # Up to that window the ranks are sure to be in step. After it they don't wait long for one that has failed.
    training.engine.add_event_handler(Events.ITERATION_STARTED(once=4), lambda: set_patience(0.02))
    try:
        training.run()
    except RuntimeError as error:  # A wrong gradient is an AssertionError, and fails the test.
        if rank == 1:
            os._exit(4 if isinstance(error, TrackerError) else 5 if "It is broken." in str(error) else 1)
        return "raised"
    training.check_means()
    return "went on"


@pytest.mark.parametrize("point", POINTS)
def test_a_rank_that_is_killed_at_any_point_gives_an_error_and_no_wrong_gradient(point):
    codes, outcomes = launch_ranks(with_a_fault, 3, point, True)
    assert (codes, outcomes[0].value, outcomes[2].value) == ([0, -9, 0], "raised", "raised")


@pytest.mark.parametrize(("point", "code"), list(zip(POINTS, [0, 0, 4, 4, 0, 5], strict=True)))
def test_a_failure_is_raised_only_where_the_others_may_have_launched(point, code):
    codes, outcomes = launch_ranks(with_a_fault, 2, point, False)
    assert (codes, outcomes[0].value) == ([0, code], "raised" if code else "went on")


def ways_beside(rank, what):
    set_patience()
    engine, stop, options = echo(), threading.Event(), {}
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])] if "subgroup" in what else [None, None]
    pair, works, pool, kept = pairs[rank // 2], [], None, None
    if what == "a thread of the user's":
        threading.Thread(target=lambda: stop.wait(), name="mine").start()
    elif what == "an idle pool":
        (pool := ThreadPoolExecutor(thread_name_prefix="pool")).submit(int).result()
    elif what == "a bar and a loader":
        kept = tqdm(file=io.StringIO()), iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    elif what == "destroyed":
        kept = dist.group.WORLD
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: dist.destroy_process_group())
    elif what == "a subgroup in use":
        engine.add_event_handler(Events.ITERATION_STARTED, lambda: dist.all_reduce(torch.ones(1), group=pair))
    elif what == "a subgroup with work in flight":  # Its other half is launched only after the window.
        launch = lambda: works.append(dist.all_reduce(torch.ones(1), group=pair, async_op=True))  # noqa: E731
        dist.barrier(pair)
        engine.add_event_handler(ITERATION if rank % 2 else Events.ITERATION_STARTED, launch)
    elif what == "its own subgroup":
        options = {"group": pair}
    elif what == "no count":
        sys.modules["ignite_trackers.distributed.collective"].collectives_on = lambda group: {}
    elif what == "gloo":
        options = {"backend": "gloo"}
    windows = reduced(engine, ITERATION, reads=True, **options)
    engine.run([rank] * 2)
    stop.set()
    del pool, kept
    for work in works:
        work.wait()
    return [(means.losses["loss"], means.window.way) for means in windows]


@pytest.mark.parametrize(
    ("what", "way"),
    [
        ("a subgroup in use", "gloo"),
        (
            "a subgroup with work in flight",
            "store, since some ranks have launched a collective that others have yet to",
        ),
        ("an idle pool", "store, since the thread 'pool_0' may launch collectives"),
        ("a bar and a loader", "gloo"),
        ("destroyed", "store, since the process group has been destroyed"),
        ("its own subgroup", "store, since the group is only a part of the job"),
        ("a thread of the user's", "store, since the thread 'mine' may launch collectives"),
        ("no count", "store, since the backend doesn't count its collectives"),
        ("gloo", 'store, since backend="gloo"'),
    ],
)
def test_a_window_goes_through_the_store_unless_a_collective_is_shown_to_be_safe(what, way):
    mean = 0.5 if what == "its own subgroup" else 1.5
    assert run_ranks(ways_beside, 4, what)[0] == ([(mean, way)] * 2, [])


def with_a_first_collective_that_fails(rank):
    def fail(nbytes):
        if rank == 1:
            raise RuntimeError("It is broken.")

    set_patience()
    watch_collectives(fail)
    training = Training("DDP")
    try:
        training.run()
    except RuntimeError as error:
        if rank == 1:
            os._exit(5 if "It is broken." in str(error) and training.engine.state.iteration == 1 else 1)
        return "raised"


def test_the_error_of_our_first_collective_is_raised_and_the_peer_does_not_hang():
    codes, outcomes = launch_ranks(with_a_first_collective_that_fails, 2)
    assert (codes, outcomes[0].value) == ([0, 5], "raised")
