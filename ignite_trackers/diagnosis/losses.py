"""Turns what is found in a run's losses and metrics into findings, one for each incident."""

import copy
import dataclasses
import re
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

from ignite_trackers.core.finding import Cause, Finding
from ignite_trackers.core.keys import may_be_undefined, words_of
from ignite_trackers.diagnosis.curves import RECOVERED, LossCurve, is_a_loss
from ignite_trackers.diagnosis.rates import RateLog

_MOST_SPIKES = 5
MOST_CURVES = 32
_ONE_INCIDENT = 100
_SCORE_OR_LOSS = re.compile(r"\b(dice|m?iou|jaccard|f1|hausdorff|ssim|psnr|corr|pearson)\b")
_GRADIENT_NORM = re.compile(r"\b(grad|grads|gradient|gradients|g) ?norm\b|\bnorm\b.*\bgrad")


def is_gradient_norm(key: str) -> bool:
    """Under AMP it is infinite on each step that is skipped, which is no fault."""
    return _GRADIENT_NORM.search(words_of(key)) is not None


def counts_as_a_loss(key: str, losses: Collection[str]) -> bool:
    """`losses` are the names in that section, where a plain dict also puts its scores. `dice` may be either."""
    if key not in losses:
        return False
    is_unnamed = not any("loss" in name.lower() for name in losses)
    return (is_a_loss(key) and not may_be_undefined(key)) or (is_unnamed and bool(_SCORE_OR_LOSS.search(words_of(key))))


def is_harmless_nan(key: str, losses: Collection[str]) -> bool:
    return may_be_undefined(key) and not counts_as_a_loss(key, losses)


class LossWatch:
    """The detectors of one engine's losses, or of one stored run's.

    Args:
        unit: what the steps count, for the messages.

    Attributes:
        rates: the run's learning rate, as far as it is known.
    """

    def __init__(self, unit: str = "iteration") -> None:
        self.rates = RateLog()
        self._unit = unit
        self._curves: dict[str, LossCurve] = {}
        self._spikes: list[int] = []
        self._drifts: list[str] = []
        self._nonfinite: dict[str, int] = {}  # The first step, by what was hit: a loss, a norm or anything else.

    def state_dict(self) -> dict[str, Any]:
        curves = {name: dataclasses.asdict(curve) for name, curve in self._curves.items()}
        found = {"spikes": list(self._spikes), "drifts": list(self._drifts), "nonfinite": dict(self._nonfinite)}
        return {"curves": curves, **found}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curves = {name: LossCurve(**copy.deepcopy(curve)) for name, curve in state["curves"].items()}
        self._spikes = list(state["spikes"])
        self._drifts = list(state["drifts"])
        self._nonfinite = dict(state["nonfinite"])

    def see(
        self,
        key: str,
        steps: Sequence[int],
        values: Sequence[float],
        rank: int | None = None,
        short: Container[int] = (),
    ) -> Iterator[Finding]:
        """What the next values of a loss show. `rank` is None in a process that is on its own."""
        if key not in self._curves:
            if len(self._curves) >= MOST_CURVES:
                return
            self._curves[key] = LossCurve(key)
        for finding in self._curves[key].see(steps, values, self.rates.at(steps), short):
            where = self._where(finding.step, rank if finding.kind == "spike" else None)
            message = where.join(finding.message.rsplit("{where}", 1))
            yield finding._replace(message=message, rank=rank)

    def is_news(self, finding: Finding) -> bool:
        """One incident shows in several losses, and on several ranks."""
        if finding.kind == "spike":
            step = finding.step or 0
            if len(self._spikes) >= _MOST_SPIKES or any(abs(step - known) <= _ONE_INCIDENT for known in self._spikes):
                return False
            self._spikes.append(step)
        elif finding.kind == RECOVERED:  # Should it diverge again, that is news.
            self._drifts = [kind for kind in self._drifts if kind != "diverged"]
            return False
        elif finding.kind in self._drifts:
            return False
        else:
            self._drifts.append(finding.kind)
        return True

    def explained(self, key: str, cause: Cause, rank: int | None) -> Finding | None:
        """The first NaN in a loss, with its cause. That is news also after a finding on it that had none."""
        known = self._nonfinite
        if "cause" in known or not 0 <= known.setdefault("loss", cause.iteration) - cause.iteration <= 1:
            return None
        known["cause"] = cause.iteration
        opening = cause.opening.format(key=repr(key), where=self._where(cause.iteration, rank))
        return Finding("nonfinite", f"{opening} {cause.details}", cause.iteration, key, rank)

    def nonfinite(self, key: str, is_loss: bool, step: int, rank: int | None, where: str = "") -> Finding | None:
        """The first NaN. After one in a metric or an evaluation, which can be harmless, also the first in a loss."""
        hit = "loss" if is_loss else "other"
        if is_gradient_norm(key):
            hit = "norm"
        known = self._nonfinite
        is_news = hit not in known and "loss" not in known and not (hit == "loss" and known.get("other") == step)
        known.setdefault(hit, step)
        if not is_news:
            return None
        if hit == "norm":
            advice = (
                "Under AMP that is normal now and then: the scaler skips the step. To keep the curve finite, log the "
                "norm only for steps that were taken."
            )
        elif is_loss or "loss" in key.lower():
            advice = (
                "Look at that batch, and at divisions and logarithms in the loss; then try a lower learning rate or "
                "clipping."
            )
        else:
            advice = "If it can be undefined there, as a mean of nothing is, leave it out or give it the weight 0."
        message = f"{key!r} first became NaN or infinite {where or f'at {self._where(step, rank)}'}. {advice}"
        return Finding("nonfinite", message, step, key, rank)

    def is_first_in_a_loss(self, step: int) -> bool:
        """Whether a loss's NaN at that step may be the first, and has no cause yet."""
        return "cause" not in self._nonfinite and step <= self._nonfinite.get("loss", step)

    def has_nonfinite_loss(self) -> bool:
        return "loss" in self._nonfinite

    def _where(self, step: int | None, rank: int | None) -> str:
        return f"{self._unit} {step}" + ("" if rank is None else f" on rank {rank}")
