"""Counts the points of a run's curves for its manifest, at little cost for each record."""

from ignite_trackers.storage.manifest import MOST_CURVES, CurveExtent, StoredRun, add_points


class CurveCounter:
    def __init__(self, run: StoredRun) -> None:
        self._before = run
        self._first_step_and_count: dict[tuple[str, ...], list[int]] = {}

    def count(self, names: tuple[str, ...], step: int) -> bool:
        """Whether the manifest is worth writing again: for new curves, and each time that a count has doubled."""
        entry = self._first_step_and_count.get(names)
        if entry is None:
            if len(self._first_step_and_count) >= MOST_CURVES:
                return False
            entry = self._first_step_and_count[names] = [step, 0]
        entry[1] += 1
        return entry[1].bit_count() == 1

    def run(self) -> StoredRun:
        curves = dict(self._before.curves)
        for names, (first_step, count) in list(self._first_step_and_count.items()):
            add_points(curves, names, CurveExtent(first_step, count))
        return StoredRun(self._before.run_id, curves)
