"""A validation loss that has risen well over its best while the training loss fell."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ignite_trackers.core.directions import Directions
from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import words_of
from ignite_trackers.diagnosis.curves import is_reinforcement_learning

KIND = "overfitting"
FEWEST_EVALUATIONS = 5
LAST = 3
_EACH_OVER = 0.08
_WELL_OVER = 0.2
_LAST_OVER = 0.3
_LOSS = re.compile(r"\b(\w*loss|nll|b?ce|xent|cross entropy)\b")
_SPEED = re.compile(r"\b(per sec\w*|runtime|time|latency|fps)\b")
_TOTAL = re.compile(r"((train|training|val|valid|validation|eval|test|total) )*loss( epoch| total)?")
_ADVERSARIES = re.compile(r"\b(g|d|gen|generator|disc|discriminator|adv|gan|critic|fake)\b")


class Evaluations(NamedTuple):
    """One evaluator's results, with a value for each step in each list.

    Attributes:
        scores: its losses and metrics by name.
        training: the training losses by name, each as its mean since the evaluation before.
    """

    steps: Sequence[int]
    scores: Mapping[str, Sequence[float]]
    training: Mapping[str, Sequence[float]]

    def loss_name(self) -> str | None:
        """That of the validation loss, if it can be judged. Adversaries' losses rise and fall in healthy runs."""
        names = [*self.scores, *self.training]
        if is_reinforcement_learning(names) or any(_ADVERSARIES.search(words_of(name)) for name in self.training):
            return None
        losses = [name for name in self.scores if name in self.training or _LOSS.search(words_of(name))]
        return _main(losses) if self.training and len(self.steps) >= FEWEST_EVALUATIONS else None


def find_overfitting(evaluations: Evaluations, unit: str, of: str = "") -> Finding | None:
    """As things stand at the last evaluation. `of` names the evaluator in the message."""
    name = evaluations.loss_name()
    if name is None:
        return None
    loss = np.asarray(evaluations.scores[name])
    training = np.asarray(evaluations.training[_main(evaluations.training) or ""])
    if not np.isfinite([loss, training]).all():
        return None
    best_at = int(loss[:-LAST].argmin())
    # The best may be luck, so its neighbours count too. Second differences give the noise, whatever the trend.
    level = float(np.sort(loss[max(best_at - 1, 0) : best_at + 2])[1])
    noise = float(np.median(np.abs(np.diff(loss, 2))))
    last = loss[-LAST:]
    has_risen = last.min() > level + _EACH_OVER * abs(level) and last[-1] > level + _LAST_OVER * abs(level)
    is_well_over = np.median(last) - level > max(_WELL_OVER * abs(level), 3 * noise, (loss[0] - level) / 50)
    has_fallen = training[-1] < training[best_at] - _EACH_OVER * abs(training[best_at])
    if not (has_risen and is_well_over and has_fallen) or _do_scores_improve(evaluations, name, best_at):
        return None
    step = evaluations.steps[best_at]
    message = (
        f"{name!r}{of} was best at {unit} {step}, with {number(loss[best_at])}, and has risen to {number(loss[-1])} "
        f"while the training loss fell from {number(training[best_at])} to {number(training[-1])}. Use the checkpoint "
        "from there, and stop earlier with Ignite's EarlyStopping, or add weight decay, dropout or augmentation."
    )
    return Finding(KIND, message, step, name)


def _do_scores_improve(evaluations: Evaluations, loss_name: str, best_at: int) -> bool:
    """A model that grows sure of itself gets a higher loss, and may still be getting better."""
    improving = []
    for name, values in evaluations.scores.items():
        best = Directions().best_of(name)
        is_a_score = name != loss_name and not _LOSS.search(words_of(name)) and not _SPEED.search(words_of(name))
        if best and is_a_score and np.isfinite(values).all():
            score = np.asarray(values) * (1 if best == "highest" else -1)
            is_record = score[-LAST:].max() > score[:-LAST].max()
            improving.append(is_record or np.median(score[-LAST:]) > score[: best_at + 2].max())
    return any(improving) and 2 * sum(improving) >= len(improving)


def _main(names: Iterable[str]) -> str | None:
    """The total, if a name says so, and else the first."""
    return min(names, key=lambda name: not _TOTAL.fullmatch(words_of(name)), default=None)
