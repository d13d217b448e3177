"""The one shape of data that every destination receives."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ignite_trackers.core.media import Media


class Progress(NamedTuple):
    """How far the trainer is. `rate` and `eta` count all that has run since this process started it."""

    phase: str
    epoch: int
    max_epochs: int | None
    iteration: int
    total: int | None
    rate: float | None
    eta: float | None
    dashboard: str | None


@dataclass(slots=True)
class Record:
    """Everything that one write logged. Trackers share it, so they must not change it.

    Attributes:
        step: the position on the x axis.
        scalars: numbers by key. NaN and infinity are kept.
        media: pictures, text, histograms and the like by key.
        time: when it was logged, in seconds since 1970.
        phase: the tag of the handler that made it, such as "train".
        partial: whether a rank is missing from its means.
        config: the whole config as plain data, in the record that `log_config` makes.
        notes: what the monitors say beside numbers: such as "findings", "environment" and "seconds".
        position: how far training was when it was logged. A resume hides records by this, whatever their step.
        progress: the trainer's epoch and ETA, if a tracker asks for them.
        late: whether this tracker has already got a record that was logged after it, as when it waited for a rank.

    Example:
        >>> Record(step=3, scalars={"loss": 0.25}).scalars
        {'loss': 0.25}
    """

    step: int
    scalars: dict[str, float] = field(default_factory=dict)
    media: dict[str, Media] = field(default_factory=dict)
    time: float = field(default_factory=time.time)
    phase: str | None = None
    partial: bool = False
    config: dict[str, Any] | None = None
    notes: dict[str, Any] | None = None
    position: float | None = None
    progress: Progress | None = None
    late: bool = False

    def is_empty(self) -> bool:
        """Trackers never get such a record."""
        return not (self.scalars or self.media or self.notes) and self.config is None
