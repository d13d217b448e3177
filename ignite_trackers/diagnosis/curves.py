"""What can go wrong with one loss curve. It runs on each iteration's values while training, and on stored curves."""

import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.formatting import number
from ignite_trackers.core.keys import words_of

_RECENT = 50  # Values are judged by this many before them.
_CLIMB = 10  # A spike may take this many to reach its height.
_FEWEST_BEFORE = 8
_SHORTEST_STRETCH = 10
_MOST_LEVELS = 200
_ZEROS_IN_A_ROW = 30
_SIGMA_PER_STEP = 1.05  # For normal noise, its standard deviation over the median step from one value to the next.

_NO_LOSS = re.compile(
    r"\b(rewards?|returns?|acc\d*|accuracy|score|f1|m?iou|dice|psnr|ssim|auc|auroc|map|precision|recall|bleu|top\d*|lr|rate"
    r"|norm|scale|count|num|size|length|len|tokens|samples|steps?|epoch|time|secs|fps|temperature|ppl|perplexity)\b"
)
# Regularisers and the losses of adversaries and of reinforcement learning rise and vanish in healthy runs.
_MAY_DRIFT = re.compile(
    r"\b(kl|kld|reg|penalty|gp|aux|commit|commitment|g|d|gen|generator|disc|discriminator|adv|gan|policy|pg|actor"
    r"|critic|value|vf|q|td|alpha|(?<!cross )entropy)\b"
)


def is_a_loss(key: str) -> bool:
    """For a number among a step's losses. A plain dict often holds a reward or an accuracy too."""
    return "loss" in key.lower() or not _NO_LOSS.search(words_of(key))


@dataclass
class LossCurve:
    """Finds spikes, divergence and collapse. Its fields are plain, so that a checkpoint can hold them.

    Attributes:
        recent: the latest finite values.
        stretch, stretch_from: the values since the last whole stretch, and the step of their first.
        levels: the medians of earlier stretches, thinned.
        best: the lowest of those.
        risen, risen_from: the medians of the latest stretches, if they lie well above `best`, and where they began.
        zeros, zeros_from: how many of the latest values were zero, and since which step.
        highest_spike: a spike has to be twice as high as an earlier one, since it else is a feature of the loss.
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

    def __post_init__(self) -> None:
        self.is_drift_over |= _MAY_DRIFT.search(words_of(self.key)) is not None

    def see(self, steps: Sequence[int], values: Sequence[float], short: Container[int] = ()) -> Iterator[Finding]:
        """The steps in `short` had far fewer samples than usual, as an epoch's last batch has, and so more noise."""
        recent = self.recent
        for step, value in zip(steps, values, strict=True):
            if not math.isfinite(value):
                continue
            if not self.count:
                self.first = value
            self.count += 1
            if (
                self.count > _FEWEST_BEFORE
                and self._may_be_spike(value)
                and (finding := self._spike(step, value, step in short))
            ):
                yield finding
            recent.append(value)
            if len(recent) > _RECENT + _CLIMB:
                del recent[0]
            if not self.is_drift_over and (finding := self._drift(step, value)):
                self.is_drift_over = True
                yield finding

    def _may_be_spike(self, value: float) -> bool:
        """A quick test that most values fail. These two are in both sets of earlier values that `_spike` looks at."""
        recent = self.recent
        return len(recent) < _RECENT + _CLIMB or value > max(recent[_CLIMB], recent[-_CLIMB - 1])

    def _spike(self, step: int, value: float, is_short: bool) -> Finding | None:
        before = self.recent[-_RECENT:]
        before_the_climb = self.recent[:-_CLIMB] if self.count > _RECENT + _CLIMB else before
        if value <= max(before_the_climb) and value <= max(before):
            return None
        for earlier in (before, before_the_climb):
            level = median(earlier)
            if self._stands_out(value, earlier, level, is_short):
                is_news = value - level > 2 * self.highest_spike
                self.highest_spike = max(self.highest_spike, value - level)
                message = (
                    f"{self.key!r} jumped to {number(value)} at {{where}}, from about {number(level)}. Look at that "
                    "batch; if it happens again, try clipping the gradients or a lower learning rate. If a term is "
                    "added only now and then, log it under a key of its own."
                )
                return Finding("spike", message, step, self.key) if is_news else None
        return None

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
        if scatter > 0.5 and self.levels and value < self.levels[0] / 4:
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
        has_exploded = level > 1e4 * max(abs(self.first), 1)
        doubt = _noise(stretch) / math.sqrt(len(stretch))
        # A factor says nothing about a negative loss, so that has to cross zero.
        is_high = (
            self.best and level > 0 and level - self.best > max(abs(self.best) / 2, min(10 * doubt, 3 * abs(self.best)))
        )
        if not has_exploded and not (is_high and level > median(self.levels)):
            self.risen = []
            self.best = min(self.best, level)
            self.levels = [*(self.levels if len(self.levels) < _MOST_LEVELS else self.levels[::2]), level]
            return None
        self.risen_from = self.risen_from if self.risen else self.stretch_from
        self.risen.append(level)
        if not has_exploded and not self._stays_up(doubt):
            return None
        origin = min(self.best, self.first) if has_exploded else self.best
        message = (
            f"{self.key!r} began to rise at about {{where}}, from {number(origin)} to {number(level)}, and isn't "
            "coming back. Go on from a checkpoint before that, with a lower learning rate or clipping, and check "
            "whether the data or the schedule changed there."
        )
        return Finding("diverged", message, self.risen_from, self.key)

    def _stays_up(self, doubt: float) -> bool:
        """After a warm restart the loss rises too, but then it falls."""
        excess = self.risen[-1] - self.best
        is_holding = excess >= 0.9 * (max(self.risen) - self.best) and doubt < excess / 50
        is_far_up = min(self.risen[-2:]) - self.best > 3 * abs(self.best) and self.risen[-1] >= self.risen[0]
        if is_far_up:
            return len(self.risen) >= 2
        return len(self.risen) >= (3 if is_holding else 8)


def _noise(values: Sequence[float]) -> float:
    """The standard deviation of the noise, whatever the trend and a few outliers do."""
    return _SIGMA_PER_STEP * median([abs(second - first) for first, second in pairwise(values)])
