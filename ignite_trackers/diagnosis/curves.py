"""What can go wrong with one loss curve. It runs on each iteration's values while training, and on stored curves."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import TypeVar

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import is_diagnostic, words_of

T = TypeVar("T")

_RECENT = 50  # Values are judged by this many before them.
_CLIMB = 10  # A spike may take this many to reach its height.
_FEWEST_BEFORE = 8
_SHORTEST_STRETCH = 10
_MOST_LEVELS = 200
_ZEROS_IN_A_ROW = 30
_ABOUT_THE_SAME_RATE = 0.8
_SIGMA_PER_STEP = 1.05  # For normal noise, its standard deviation over the median step from one value to the next.

_NO_LOSS = re.compile(
    r"\b(rewards?|returns?|acc\d*|accuracy|score|f1|m?iou|dice|psnr|ssim|auc|auroc|map|precision|recall|bleu|top\d*|lr\d*|rate"
    r"|norm|scale|count|num|size|length|len|tokens|samples|steps?|epoch|time|secs|fps|temperature|ppl|perplexity)\b"
)
# Regularisers and the losses of adversaries and of reinforcement learning rise and vanish in healthy runs.
_MAY_DRIFT = re.compile(
    r"\b(kl|kld|reg|penalty|gp|aux|commit|commitment|g|d|gen|generator|disc|discriminator|adv|gan|policy|pg|actor"
    r"|critic|value|vf|q|td|alpha|(?<!cross )entropy)\b"
)
_OF_REINFORCEMENT_LEARNING = re.compile(
    r"\b((rew|rewards?|(?<!num )returns?)( (mean|avg|max|min|std|sum|total))?$"
    r"|(ep|episode|episodic) (returns?|rewards?|len)|rewards? \w+ (mean|std)|approx ?kl|explained var\w*"
    r"|(policy|policy gradient|pg|actor|qf\d*|td) (loss|error)|loss (policy|pg|actor)|q values?)\b"
)
_OF_PREFERENCE_TUNING = re.compile(r"\b(chosen|rejected)\b")  # It logs rewards too, and its loss is an ordinary one.
RECOVERED = "recovered"  # The kind that `LossCurve` gives when a loss is back after diverging. It is no finding.


def is_reinforcement_learning(keys: Iterable[str]) -> bool:
    """Then the shape of a loss says nothing: its targets grow with the reward."""
    names = [words_of(key) for key in keys if not is_diagnostic(key)]
    return any(map(_OF_REINFORCEMENT_LEARNING.search, names)) and not any(map(_OF_PREFERENCE_TUNING.search, names))


def is_a_loss(key: str) -> bool:
    """For a number among a step's losses. A plain dict often holds a reward or an accuracy too."""
    return "loss" in key.lower() or not _NO_LOSS.search(words_of(key))


@dataclass
class LossCurve:
    """Finds spikes, divergence and collapse. Its fields are plain, so that a checkpoint can hold them.

    Attributes:
        recent, recent_rates: the latest finite values, and the learning rates that they had.
        stretch, stretch_from: the values since the last whole stretch, and the step of their first.
        levels: the medians of earlier stretches, thinned.
        best, best_rate: the lowest of those, and its learning rate.
        first_cycle: the rate and level of the stretches before the rate began to rise again, thinned.
        has_restarted: whether the rate has risen again after falling.
        risen, risen_from: the medians of the latest stretches, if they lie well above `best`, and where they began.
        zeros, zeros_from: how many of the latest values were zero, and since which step.
        highest_spike: a spike has to be twice as high as an earlier one, since it else is a feature of the loss.
        is_drift_over, is_diverged: whether a drift is no longer looked for, and whether that is until it comes back.
    """

    key: str
    count: int = 0
    first: float = 0.0
    recent: list[float] = field(default_factory=list)
    stretch: list[float] = field(default_factory=list)
    stretch_from: int = 0
    levels: list[float] = field(default_factory=list)
    best: float = math.inf
    risen: list[float] = field(default_factory=list)
    risen_from: int = 0
    zeros: int = 0
    zeros_from: int = 0
    highest_spike: float = 0.0
    is_drift_over: bool = False
    is_diverged: bool = False
    recent_rates: list[float] = field(default_factory=list)
    best_rate: float = 0.0
    first_cycle: list[list[float]] = field(default_factory=list)
    has_restarted: bool = False

    def __post_init__(self) -> None:
        self.recent_rates = self.recent_rates or [0.0] * len(self.recent)  # Release 0.2.0 saved none.
        self.is_drift_over |= _MAY_DRIFT.search(words_of(self.key)) is not None

    def see(
        self, steps: Sequence[int], values: Sequence[float], rates: Sequence[float], short: Container[int] = ()
    ) -> Iterator[Finding]:
        """The steps in `short` had far fewer samples than usual, as an epoch's last batch has, and so more noise."""
        recent = self.recent
        recent_rates = self.recent_rates
        for step, value, rate in zip(steps, values, rates, strict=True):
            if not math.isfinite(value):
                continue
            if not self.count:
                self.first = value
            self.count += 1
            recent_rates.append(rate)
            if (
                self.count > _FEWEST_BEFORE
                and self._may_be_spike(value)
                and (finding := self._spike(step, value, step in short))
            ):
                yield finding
            recent.append(value)
            if len(recent) > _RECENT + _CLIMB:
                del recent[0]
            if len(recent_rates) > _RECENT + _CLIMB:
                del recent_rates[0]
            if not self.is_drift_over and (finding := self._drift(step, value)):
                yield finding

    def _may_be_spike(self, value: float) -> bool:
        """A quick test that most values fail: a spike exceeds any two of the values that `_spike` compares it with."""
        recent = self.recent
        return len(recent) < _RECENT + _CLIMB or value > max(recent[_CLIMB], recent[-_CLIMB - 1])

    def _spike(self, step: int, value: float, is_short: bool) -> Finding | None:
        before = self.recent[-_RECENT:]
        before_the_climb = self.recent[:-_CLIMB] if self.count > _RECENT + _CLIMB else before
        if value <= max(before_the_climb) and value <= max(before):
            return None
        for earlier in (before, before_the_climb):
            level = median(earlier)
            if self._stands_out(value, earlier, level, is_short) and not self._follows_a_restart(value):
                is_news = value - level > 2 * self.highest_spike
                self.highest_spike = max(self.highest_spike, value - level)
                message = (
                    f"{self.key!r} jumped to {number(value)} at {{where}}, from about {number(level)}. Look at that "
                    "batch; if it happens again, try clipping the gradients or a lower learning rate. If a term is "
                    "added only now and then, log it under a key of its own."
                )
                return Finding("spike", message, step, self.key) if is_news else None
        return None

    def _follows_a_restart(self, value: float) -> bool:
        """Whether the rate has just gone back up to one that the run has had, with a loss that is like its first."""
        rates = self.recent_rates
        lowest = min(rates)
        highest_since = max(rates[rates.index(lowest) :])
        highest_ever = max([rate for rate, _ in self.first_cycle] + rates[: rates.index(lowest)], default=0)
        return 2 * lowest < highest_since <= highest_ever / _ABOUT_THE_SAME_RATE and value < 2 * abs(self.first)

    def _stands_out(self, value: float, earlier: list[float], level: float, is_short: bool) -> bool:
        """Whether it is over twice the median, and beyond both the recent extremes and what their noise could give."""
        highest = max(earlier)
        caution = 10 if is_short or len(earlier) < _RECENT else 1
        if not level or value - level <= caution * max(abs(level), 3 * (highest - level)):
            return False
        if min(earlier) <= 0:
            return value - level > 12 * _noise(earlier)
        # Losses scatter by factors. One that has all but vanished does so by large ones, which mean nothing.
        scatter = _noise([math.log(each) for each in earlier])
        of_the_start = value / self.levels[0] if self.levels and self.levels[0] > 0 else math.inf
        if (scatter > 0.5 and of_the_start < 1 / 4) or (scatter > 0.25 and of_the_start < 1 / 10):
            return False
        is_clear = value > 3 * highest
        return math.log(value / level) > (5 if is_clear else 8) * scatter or value > 10 * highest

    def _drift(self, step: int, value: float) -> Finding | None:
        if value:
            self.zeros = 0
        else:
            self.zeros_from = self.zeros_from if self.zeros else step
            self.zeros += 1
            if self.zeros == _ZEROS_IN_A_ROW and (finding := self._collapse()):
                self.is_drift_over = True
                return finding
        if not self.stretch:
            self.stretch_from = step
        self.stretch.append(value)
        # Stretches are short at first, so that a short curve has several too.
        if len(self.stretch) < _RECENT and len(self.stretch) < max(_SHORTEST_STRETCH, self.count // 6):
            return None
        stretch = self.stretch
        self.stretch = []
        return self._divergence(stretch)

    def _collapse(self) -> Finding | None:
        """A loss that dwindles to zero, or that is zero most of the time, hasn't collapsed."""
        before = self.recent[:-_ZEROS_IN_A_ROW]
        if len(before) < _FEWEST_BEFORE or not all(before):
            return None
        level = median(before)
        if abs(level) < max(1e-3, abs(median(self.levels)) / 100):
            return None
        message = (
            f"{self.key!r} fell from about {number(level)} to exactly 0 at {{where}}, and stayed there. Check that "
            "the batches still have targets, that none leak into the inputs, and that no NaN is being turned into 0."
        )
        return Finding("collapsed", message, self.zeros_from, self.key)

    def _divergence(self, stretch: list[float]) -> Finding | None:
        level = median(stretch)
        rates = self.recent_rates[-len(stretch) :]
        if self.is_diverged:
            self.is_diverged = not is_back(level, self.best)
            return None if self.is_diverged else Finding(RECOVERED, "", self.stretch_from, self.key)
        has_exploded = level > 1e4 * max(abs(self.first), 1)
        doubt = _noise(stretch) / math.sqrt(len(stretch))
        best = self._best_at(max(rates))
        # A factor says nothing about a negative loss, so that has to cross zero.
        is_high = best and level > 0 and level - best > max(abs(best) / 2, min(10 * doubt, 3 * abs(best)))
        if not has_exploded and not (is_high and level > median(self.levels)):
            self._note_level(level, rates)
            return None
        self.risen_from = self.risen_from if self.risen else self.stretch_from
        self.risen.append(level)
        if not has_exploded and not self._stays_up(best, doubt):
            return None
        self.is_diverged = True
        self.risen = []
        self.best = min(self.best, self.first) if has_exploded else self.best
        message = (
            f"{self.key!r} began to rise at about {{where}}, from {number(self.best)} to {number(level)}, and hasn't "
            "come back so far. Go on from a checkpoint before that, with a lower learning rate or clipping, and check "
            "whether the data or the schedule changed there."
        )
        return Finding("diverged", message, self.risen_from, self.key)

    def _best_at(self, rate: float) -> float:
        """A higher rate makes for a higher loss. So that is judged by what the first cycle reached at such a rate."""
        if rate * _ABOUT_THE_SAME_RATE <= self.best_rate or not self.first_cycle:
            return self.best
        comparable = min(rate, max(known for known, _ in self.first_cycle)) * _ABOUT_THE_SAME_RATE
        return min(level for known, level in self.first_cycle if known >= comparable)

    def _note_level(self, level: float, rates: list[float]) -> None:
        self.risen = []
        if level < self.best:
            self.best = level
            self.best_rate = min(rates)
        self.levels = [*_thinned(self.levels), level]
        known = [rate for rate, _ in self.first_cycle]
        has_fallen = bool(known) and min(known[-1], *rates) < max(known) * _ABOUT_THE_SAME_RATE
        self.has_restarted |= has_fallen and rates[-1] > min(known[-1], *rates)
        if not self.has_restarted:
            self.first_cycle = [*_thinned(self.first_cycle), [min(rates), level]]

    def _stays_up(self, best: float, doubt: float) -> bool:
        """After a warm restart that we don't know of, the loss rises too, but then it falls."""
        excess = self.risen[-1] - best
        is_holding = excess >= 0.9 * (max(self.risen) - best) and doubt < excess / 50
        is_far_up = min(self.risen[-2:]) - best > 3 * abs(best) and self.risen[-1] >= self.risen[0]
        if is_far_up:
            return len(self.risen) >= 2
        return len(self.risen) >= (3 if is_holding else 8)


def is_back(level: float, best: float) -> bool:
    """Whether a loss that had risen is about as low again as it was before."""
    return level - best <= abs(best) / 4


def _thinned(kept: list[T]) -> list[T]:
    return kept if len(kept) < _MOST_LEVELS else kept[::2]


def _noise(values: Sequence[float]) -> float:
    """The standard deviation of the noise, whatever the trend and a few outliers do."""
    return _SIGMA_PER_STEP * median([abs(second - first) for first, second in pairwise(values)])
