"""Which of a run's keys tell the most, and which one a user means by a short name."""

import functools
import re
from collections.abc import Sequence

from ignite_trackers.core.directions import Directions, is_main_score
from ignite_trackers.core.formatting import some_of
from ignite_trackers.core.keys import chosen_keys, sounds_like_evaluation, sounds_like_training_loss, words_of
from ignite_trackers.diagnosis.curves import is_reinforcement_learning
from ignite_trackers.runs.state import RunState

MOST_CANDIDATES = 12  # Keys that an error message names.
_TOTAL_LOSS = re.compile(r"(loss )?(train |total )*loss")


def is_total_loss(key: str) -> bool:
    return _TOTAL_LOSS.fullmatch(words_of(key)) is not None


def headline(run: RunState) -> tuple[str, ...]:
    """Its keys, the most telling first: the training loss, then the main scores, then those of an evaluation."""
    return _most_telling_first(tuple(run.last_values))


@functools.lru_cache(maxsize=16)  # The runs of a sweep mostly have the same keys.
def _most_telling_first(all_keys: tuple[str, ...]) -> tuple[str, ...]:
    keys = chosen_keys(all_keys)
    losses = [] if is_reinforcement_learning(keys) else filter(sounds_like_training_loss, keys)
    loss = min(losses, key=lambda key: not is_total_loss(key), default=None)

    def place(key: str) -> tuple[bool, ...]:
        is_higher_better = Directions().best_of(key) == "highest"
        return key != loss, not is_main_score(key), not sounds_like_evaluation(key), not is_higher_better

    return tuple(sorted(keys, key=place))


def full_key(runs: Sequence[RunState], key: str) -> str:
    """The end of a key will do, if only one has it. A key that no run has is given back."""
    known = sorted({each for run in runs for each in run.last_values})
    if key in known:
        return key
    fitting = [each for each in known if each.endswith((f"/{key}", f"-{key}"))]
    if len(fitting) == 1:
        return fitting[0]
    candidates = fitting or [each for each in chosen_keys(known) if key in words_of(each).split()]
    if len(candidates) > 1:
        raise KeyError(f"{key!r} could be several keys. Give one in full: {some_of(candidates, MOST_CANDIDATES)}")
    return key
