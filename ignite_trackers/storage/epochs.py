"""How iterations turn into epochs. The status file holds a few marks, and the rest lies on the lines between them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

EpochMarks = list[list[int]]  # Each is an iteration, and the number of epochs that were done by then.

_MOST_MARKS = 1000


def add_mark(marks: EpochMarks, iteration: int, done: int) -> None:
    """It replaces the marks from its own on, as after a resume. Epochs of one length need only two."""
    while marks and (marks[-1][0] >= iteration or marks[-1][1] >= done):
        marks.pop()
    if len(marks) > 1:
        (first, first_done), (last, last_done) = marks[-2:]
        if (last - first) * (done - last_done) == (iteration - last) * (last_done - first_done):
            marks.pop()
    if len(marks) >= _MOST_MARKS:
        del marks[1::2]
    marks.append([iteration, done])


def epochs_at(iterations: Any, launches: Iterable[EpochMarks]) -> Any:
    """Beyond the last mark, epochs are as long as the one before it. None if there are too few marks."""
    marks: EpochMarks = [[0, 0]]
    for launch in launches:
        for iteration, done in launch:
            add_mark(marks, iteration, done)
    if len(marks) < 2:
        return None
    at, done_by = np.transpose(marks).astype(float)
    beyond = np.maximum(iterations - at[-1], 0) * (done_by[-1] - done_by[-2]) / (at[-1] - at[-2])
    return np.interp(iterations, at, done_by) + beyond
