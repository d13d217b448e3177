"""What a `HealthMonitor` looks for in an evaluator's results: NaN, and overfitting."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.finding import Finding
from ignite_trackers.core.flatten import as_scalar
from ignite_trackers.diagnosis.losses import is_harmless_nan
from ignite_trackers.diagnosis.overfitting import Evaluations, find_overfitting
from ignite_trackers.engine.fresh_metrics import without_stale_scores
from ignite_trackers.monitors.base import Monitor
from ignite_trackers.windows.means import Means

_MOST_EVALUATIONS = 500
_MOST_SCORES = 16

Totals = Mapping[str, tuple[float, int]]  # Each training loss's sum so far, and of how many iterations.


class EvaluatorHealth(Monitor):
    """It hands what it finds to the trainer's `HealthMonitor`.

    Args:
        on_nonfinite: takes the key, the trainer's iteration, the rank, and the place in words.
        on_finding: takes any other.
        training: gives the totals up to an iteration.
    """

    def __init__(
        self,
        tag: str,
        trainer: Engine,
        on_nonfinite: Callable[[str, int, int, str], object],
        on_finding: Callable[[Finding], object],
        training: Callable[[int], Totals],
    ) -> None:
        self._tag = tag
        self._trainer = trainer
        self._on_nonfinite = on_nonfinite
        self._on_finding = on_finding
        self._training = training
        self._totals: Totals = {}
        self._results: list[tuple[int, dict[str, float], dict[str, float]]] = []

    def before_close(self, engine: Engine) -> None:
        self.measure("trainer", {"iteration": self._trainer.state.iteration}, "max")
        metrics: list[tuple[Any, Any]] = list(without_stale_scores(engine).items())[:_MOST_SCORES]
        self.measure("scores", {str(name): value for name, value in metrics if as_scalar(value) is not None}, "last")

    before_save = before_close

    def on_window(self, means: Means) -> None:
        window = means.window
        iteration = int(means.section("trainer").get("iteration", self._trainer.state.iteration))
        for key, at, rank in [each for each in window.nonfinite() if not is_harmless_nan(each.key, means.losses)][:1]:
            on_rank = f" on rank {rank}" if len(window.ranks) > 1 else ""
            where = f"in batch {window.batch_number(at, rank)} of {self._tag!r}{on_rank}, after iteration {iteration}"
            self._on_nonfinite(key, iteration, rank, where)
        if "train" not in self._tag:
            self._add_result(iteration, {**means.losses, **means.metrics, **means.section("scores")})

    def _add_result(self, iteration: int, scores: dict[str, float]) -> None:
        before = self._totals
        self._totals = self._training(iteration)
        training = {}
        for name, (total, count) in self._totals.items():
            earlier_total, earlier_count = before.get(name, (0, 0))
            if count > earlier_count:
                training[name] = (total - earlier_total) / (count - earlier_count)
        results = [result for result in self._results if result[0] < iteration]  # Training may have started over.
        results = results[::2] if len(results) >= _MOST_EVALUATIONS else results
        if not training:
            return
        self._results = results = [*results, (iteration, scores, training)]
        evaluations = Evaluations(
            [result[0] for result in results],
            {name: [result[1].get(name, math.nan) for result in results] for name in list(scores)[:_MOST_SCORES]},
            {name: [result[2].get(name, math.nan) for result in results] for name in training},
        )
        if finding := find_overfitting(evaluations, "iteration", f" of {self._tag!r}"):
            self._on_finding(finding)
