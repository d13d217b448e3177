"""One run of another framework's trainer, as `LoopEngine`s that its callback drives."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ignite_trackers.core.config import as_mapping
from ignite_trackers.core.errors import announce
from ignite_trackers.core.record import Record
from ignite_trackers.engine.loop_engine import LoopEngine
from ignite_trackers.engine.reducer_options import ReducerOptions
from ignite_trackers.handlers.loggers.logger import TrackerLogger
from ignite_trackers.handlers.setup import check_kinds, setup_tracking, window_length
from ignite_trackers.trackers.base import BaseTracker
from ignite_trackers.trackers.registry import make_trackers
from ignite_trackers.writer.run_writer import WriterOptions

_TRACKERS = ("tensorboard", "jsonl")
_OF_THE_FRAMEWORK = {"output_path", "trainer", "optimizers", "evaluators", "tensorboard_options"}
_OF_TENSORBOARD = {"flush_secs", "filename_suffix", "purge_step"}
_OF_THE_LOGGER = ("trackers", "name", "rank", "strict", "mask", "unmask")


class _StartLine(BaseTracker):
    """The console's first line, which says where the run is. The framework has a progress bar of its own."""

    def write(self, record: Record) -> None:
        pass

    def show_start(self, message: str) -> None:
        announce(message)


class Driver:
    """It holds only settings until `begin`, since a callback may be made before its process, or be pickled.

    Attributes:
        logger: that of the latest run, or None before the first.
        trainer, evaluators: its engines. An iteration of the trainer is a step of the optimizer.
        is_running, is_in_step: whether a run, and a step of its trainer, have begun and not ended.
    """

    def __init__(self, output_path: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        known = {*inspect.signature(setup_tracking).parameters, *_OF_TENSORBOARD} - _OF_THE_FRAMEWORK
        if unknown := options.keys() - known:
            raise TypeError(f"TrackerCallback() got an unexpected keyword argument {min(unknown)!r}")
        self.options = checked_options(output_path, options)
        self.output_path = os.fspath(output_path)
        self.logger: TrackerLogger | None = None
        self.trainer = LoopEngine()
        self.evaluators: dict[str, LoopEngine] = {}
        self.is_running = self.is_in_step = False
        self._last_state: dict[str, Any] = {}  # Of the run before, which the next may continue.
        self._baselines: dict[str, Any] = {}  # Scores from before the first run.

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (self.output_path, self.options)

    def set_up(
        self, model: Any, optimizers: Any, tags: Iterable[str], config: Mapping[str, Any], **options: Any
    ) -> None:
        """The user's own `config` goes on top of the framework's."""
        self.close(None)
        self._last_state = self.state()
        self.is_in_step = False
        self.trainer = LoopEngine()
        self.evaluators = {tag: LoopEngine() for tag in tags}
        is_flattened = any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())
        defaults = {"model": None if is_flattened else model, "trackers": [*_TRACKERS, _StartLine()]}
        options = {**defaults, **self.options, **options}
        options["config"] = {**config, **as_mapping(options.get("config") or {})}
        self.logger = setup_tracking(self.output_path, self.trainer, optimizers, self.evaluators, **options)
        self.is_running = True

    def begin(
        self, iteration: int, epochs_done: int, lengths: Mapping[str, Any], saved: Mapping[str, Any] | None
    ) -> None:
        """`lengths` are `epoch_length`, `max_epochs` and `max_iters`, each None if it isn't known.

        Without a `saved` state of that very iteration, the iteration alone says where the curves go on.
        """
        assert self.logger is not None
        if iteration:
            self.trainer.load_state_dict(
                {"iteration": iteration, "epochs_done": epochs_done, "batches_done": 0, **lengths}
            )
        saved = saved or self._last_state
        if iteration and saved and saved["iteration"] == iteration:
            self.logger.load_state_dict(saved["logger"])
        self.trainer.state.max_iters = lengths["max_iters"]
        self.trainer.begin_run(lengths["max_epochs"], lengths["epoch_length"])
        if self._baselines and not iteration:
            self.logger.log(self._baselines, 0)
        self._baselines = {}

    def begin_batch(self, batch: Any) -> None:
        """The first of a step, or a further one whose gradient is added up."""
        if self.is_in_step:
            self.trainer.add_batch(batch)
        else:
            self.trainer.begin_step(batch)
            self.is_in_step = True

    def end_step(self) -> None:
        self.is_in_step = False
        self.trainer.end_step()

    def end_evaluation(self, tag: str) -> None:
        self.evaluators[tag].end_run()
        self.trainer.skip_wait()  # Other callbacks may go on to draw samples, or to save.

    def state(self) -> dict[str, Any]:
        """For the framework's checkpoint. Call it on every rank. In the middle of a step there is none."""
        if self.logger is None or self.is_in_step:
            return {}
        return {"iteration": self.trainer.state.iteration, "logger": self.logger.state_dict()}

    def log(self, tag: str, values: Mapping[str, Any], step: int) -> None:
        """Scores that belong to no window. Outside training, a logger of their own adds them to the run.

        They then stay off the validation curve, since they may be those of any checkpoint.
        """
        if self.is_running and self.logger is not None:
            self.logger.log(_keys(tag, values), step)
        elif values:
            if self.logger is None:
                self._baselines.update(_keys(tag, values))
            options = {name: self.options[name] for name in _OF_THE_LOGGER if name in self.options}
            options.setdefault("trackers", _TRACKERS)
            folder = self.output_path if self.logger is None else self.logger.log_dir
            with TrackerLogger(folder, on_existing="append", **options) as logger:
                logger.log(_keys(f"final_{tag}" if tag.startswith("val") else tag, values), step)

    def close(self, error: BaseException | None) -> None:
        """Before the trainer's `end_run`, and without an error, that makes the run `interrupted`."""
        if self.is_running and self.logger is not None:
            self.is_running = False
            self.logger.__exit__(type(error), error, None)


def checked_options(output_path: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """A wrong one raises now, and not after the model and the data have been loaded."""
    # The checks would use a generator up, and leave nothing for the run.
    options = {name: list(value) if isinstance(value, Iterator) else value for name, value in options.items()}

    def fields_of(kind: Any) -> dict[str, Any]:
        return {field.name: options[field.name] for field in dataclasses.fields(kind) if field.name in options}

    WriterOptions(output_path, **fields_of(WriterOptions))
    ReducerOptions(**fields_of(ReducerOptions))
    make_trackers(options.get("trackers", ()))
    window_length(options.get("log_every_iters"), options.get("log_every_secs"))
    check_kinds(options.get("ignore_findings", ()), list(options.get("monitors", ())))
    return options


def _keys(tag: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"loss-{tag}/loss" if name == "loss" else f"metrics-{tag}/{name}": values[name] for name in values}


def is_one_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1)
