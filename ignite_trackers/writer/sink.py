"""A logger as the handlers and `logger.writer` see it, whether it is ours or Ignite's."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.formatting import storable
from ignite_trackers.core.secrets import SecretMasker
from ignite_trackers.trackers.tensorboard.graph import trace_graph
from ignite_trackers.writer.pending import PendingRecord

_MOST_PLAIN_KEYS = 1000
_YEAR_10000 = 253_402_200_000


class Sink:
    """Takes records. This class itself writes nothing, and subclasses write through `is_active` and `submit`.

    Attributes:
        plain_keys: the first keys that were logged by hand, which tell the findings what kind of run this is.
    """

    has_trackers = False

    def __init__(self, errors: ErrorReporter, log_dir: Path) -> None:
        self.errors = errors
        self.log_dir = log_dir
        self.masker = SecretMasker()
        self.plain_keys: set[str] = set()
        self._last_step = 0
        self._config: dict[str, Any] = {}

    def is_active(self) -> bool:
        """False where nothing is written, so that no value has to be collected."""
        return False

    def submit(self, pending: PendingRecord, has_step: bool = True) -> None:
        """Write the record. `has_step` is False for a config or a file, whose step says nothing about the run."""

    def flush(self) -> None:
        """Wait for what is queued, if anything is."""

    def log(
        self, values: Mapping[Any, Any], step: Any = None, walltime: float | None = None, has_step: bool = True
    ) -> None:
        """Without a `step`, at the last one that was logged."""
        step = self._last_step if step is None else as_step(step)
        if self.is_active():
            pending = PendingRecord(step, self.errors)
            if walltime is not None and 0 <= walltime < _YEAR_10000:
                pending.record.time = float(walltime)
            elif walltime is not None:
                message = f"walltime={walltime} is no date, so the present time is used. Pass seconds since 1970."
                self.errors.report("walltime", message)
            pending.add("", values)
            self.note_keys(pending)
            self.submit(pending, has_step)

    def note_keys(self, pending: PendingRecord) -> None:
        if len(self.plain_keys) < _MOST_PLAIN_KEYS:
            self.plain_keys.update(pending.record.scalars)

    def log_note(self, name: str, content: Any) -> None:
        """Plain data, in a record of its own at the last step."""
        if self.is_active():
            pending = PendingRecord(self._last_step, self.errors)
            pending.record.notes = {name: content}
            self.submit(pending, has_step=False)

    def log_config(self, config: Any) -> None:
        if self.is_active():
            pending = PendingRecord(self._last_step, self.errors)
            self._add_config(pending, config)
            self.submit(pending, has_step=False)

    def log_trial(self, name: str, config: Any, metrics: Mapping[Any, Any], step: int | None) -> None:
        """Settings with their results. TensorBoard shows them as a sub-run, and elsewhere they are the run's own."""
        if self.is_active():
            pending = PendingRecord(self._last_step if step is None else step, self.errors)
            pending.record.notes = {"trial": {"name": storable(name), "config": self._add_config(pending, config)}}
            pending.add("", metrics)
            self.submit(pending)

    def _add_config(self, pending: PendingRecord, config: Any) -> dict[str, Any]:
        """The record gets all settings so far. Gives the new ones."""
        added = self.masker.config(plain_config(config, self.errors))
        self.masker.arguments(sys.argv)  # A monitor may store the command later, and one notice names both.
        self.masker.announce()
        pending.record.config = self._config = {**self._config, **added}
        return added

    def log_graph(self, model: Any, inputs: Any) -> None:
        self.log({"graph": lambda: trace_graph(model, inputs)}, has_step=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy writes nothing."""
        return Sink, (ErrorReporter(), self.log_dir)
