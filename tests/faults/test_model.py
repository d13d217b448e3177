"""Launches of every kind in any order, against a plain list of what the user should see."""

import contextlib
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from ignite.engine import Engine, Events

from ignite_trackers import TrackerLogger, read_run, setup_tracking
from ignite_trackers.storage.folder import lock_folder
from tests.support.engines import our_warnings
from tests.support.events import EventFiles
from tests.support.stored import contents

EVERY = 3  # Steps between validations and checkpoints.
FILES = ["tensorboard", "jsonl"]


class Crash(Exception):
    pass


class Expected:
    """One run: its points by key and step, and the checkpoints that lie on its curves."""

    def __init__(self):
        self.points = {"loss": {}, "val": {}, "test": {}}
        self.checkpoints = {}

    def cut(self, key, after):
        self.points[key] = {step: value for step, value in self.points[key].items() if step <= after}


class Lab(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name)
        self.folder = self.root / "run"
        self.runs = []
        self.current = None
        self.second_jobs = []
        self.value = 0

    def teardown(self):
        self.scratch.cleanup()

    def key(self, name):
        return "loss-train/loss" if name == "loss" and self.has_trainer else name

    def train(self, run, done, steps, state=None, crashes=False):
        """Train from step `done` on. With no steps, it crashes in the first."""
        self.value += 1

        def after_step(logger, step):
            run.points["loss"][step] = self.value
            if step % EVERY == 0:
                logger.log({"val": self.value}, step)
                run.points["val"][step] = self.value
                run.checkpoints[step] = logger.state_dict()

        def take_step(step):
            if step > done + steps:
                raise Crash
            return self.value

        last = done + steps + (crashes or not steps)
        options = {"trackers": FILES, "config": {"launch": self.value}}
        trainer = Engine(lambda engine, _: take_step(engine.state.iteration))
        with contextlib.suppress(Crash), our_warnings():
            if self.has_trainer:
                logger = setup_tracking(self.folder, trainer, log_every_iters=1, **options)
            else:
                logger = TrackerLogger(self.folder, **options)
            with logger:
                if state:
                    logger.load_state_dict(state)
                if self.has_trainer:
                    trainer.load_state_dict({"iteration": done, "epoch_length": last, "max_epochs": 1})
                    trainer.add_event_handler(
                        Events.ITERATION_COMPLETED, lambda e: after_step(logger, e.state.iteration)
                    )
                    trainer.run([0] * last)
                    return
                for step in range(done + 1, last + 1):
                    logger.log({"loss": take_step(step)}, step)
                    after_step(logger, step)

    @initialize(has_trainer=st.booleans())
    def first_launch(self, has_trainer):
        self.has_trainer = has_trainer
        self.start_over(7, False)

    @rule(steps=st.integers(4, 10), crashes=st.booleans())
    def start_over(self, steps, crashes):
        self.current = Expected()
        self.runs.append(self.current)
        self.train(self.current, 0, steps, crashes=crashes)

    @rule(data=st.data(), resumes=st.booleans())
    def crash_in_the_first_step(self, data, resumes):
        done = data.draw(st.sampled_from(sorted(self.current.checkpoints))) * resumes
        before = contents(self.root)
        self.train(self.current, done, 0, self.current.checkpoints.get(done))
        assert contents(self.root) == before

    @rule(data=st.data(), steps=st.integers(2, 7), with_state=st.booleans(), crashes=st.booleans())
    def resume(self, data, steps, with_state, crashes):
        run = data.draw(st.sampled_from(self.runs)) if with_state else self.current
        done = data.draw(st.sampled_from(sorted(run.checkpoints)))
        if with_state or self.has_trainer:
            for key in ("loss", "val"):
                run.cut(key, done)
        else:
            run.cut("loss", done)
            if steps >= EVERY:
                run.cut("val", done)
        run.checkpoints = {step: state for step, state in run.checkpoints.items() if step <= done}
        self.train(run, done, steps, run.checkpoints[done] if with_state else None, crashes)
        if run not in self.second_jobs:
            self.current = run

    @rule(data=st.data(), key=st.sampled_from(["val", "test"]), with_state=st.booleans())
    def score(self, data, key, with_state):
        run = data.draw(st.sampled_from(self.runs)) if with_state else self.current
        self.value += 1
        with TrackerLogger(self.folder, FILES) as logger:
            if with_state:
                logger.load_state_dict(run.checkpoints[min(run.checkpoints)])
            for step in data.draw(st.lists(st.sampled_from([0, *run.checkpoints]), min_size=1, unique=True)):
                logger.log({key: self.value}, step)
                run.points[key][step] = self.value

    @precondition(lambda self: len(self.second_jobs) < 2)
    @rule(steps=st.integers(4, 7))
    def second_job(self, steps):
        as_the_first_job = lock_folder(self.folder)
        self.second_jobs.append(Expected())
        self.runs.append(self.second_jobs[-1])
        self.train(self.runs[-1], 0, steps)
        as_the_first_job.release()

    @invariant()
    def each_run_is_somewhere_and_whole(self):
        found = {read_run(path.parent).run_id: path.parent for path in self.root.rglob("metrics.jsonl")}
        assert len(found) == len(self.runs)
        for run in self.runs:
            path = found[run.checkpoints[min(run.checkpoints)]["run_id"]]
            assert (path == self.folder) == (run is self.current)
            stored, events = read_run(path), EventFiles(path)
            for name, points in run.points.items():
                key = self.key(name)
                assert (stored.scalars(key) if key in stored.keys() else []) == sorted(points.items())  # noqa: SIM118
                assert (events.scalars(key) if key in events.values else []) == sorted(points.items())


TestLab = Lab.TestCase
TestLab.settings = settings(
    max_examples=25,
    stateful_step_count=8,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
