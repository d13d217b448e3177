"""A logger as the handlers and the writer see it, whether it is ours or Ignite's."""

from collections.abc import Mapping
from typing import Any

from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.flatten import as_step
from ignite_trackers.trackers.tensorboard.graph import trace_graph
from ignite_trackers.writer.pending import PendingRecord


class Sink:
    def __init__(self, errors: ErrorReporter) -> None:
        self.errors = errors
        self._last_step = 0
        self._config: dict[str, Any] = {}

    @property
    def active(self) -> bool:
        """False where nothing is written, so that no value has to be collected."""
        return True

    @property
    def log_dir(self) -> Any:
        raise NotImplementedError

    def submit(self, draft: PendingRecord, has_step: bool = True) -> None:
        raise NotImplementedError

    def log(
        self, values: Mapping[Any, Any], step: Any = None, walltime: float | None = None, has_step: bool = True
    ) -> None:
        """Without a `step`, at the last one that was logged."""
        step = self._last_step if step is None else as_step(step)
        if self.active:
            draft = PendingRecord(step, self.errors)
            draft.head.time = walltime or draft.head.time
            draft.add("", values)
            self.submit(draft, has_step)

    def log_config(self, config: Any) -> None:
        if self.active:
            draft = PendingRecord(self._last_step, self.errors)
            self._config = draft.head.config = {**self._config, **plain_config(config, self.errors)}
            self.submit(draft, has_step=False)

    def log_graph(self, model: Any, inputs: Any) -> None:
        self.log({"graph": lambda: trace_graph(model, inputs)}, has_step=False)

    def flush(self) -> None:
        """Wait for what is queued, if anything is."""
