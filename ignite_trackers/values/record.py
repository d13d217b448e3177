"""The one shape of data that every destination receives."""

import time
from dataclasses import dataclass, field

from ignite_trackers.values.media import Media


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
