"""Another trainer's log as a source. Its format gives rows, and this makes curves of them."""

import math
from collections import Counter
from pathlib import Path

from ignite_trackers.core.formatting import some_of
from ignite_trackers.core.keys import sounds_like_training_loss
from ignite_trackers.runs.dialects import Row, column_among
from ignite_trackers.runs.log_files import logs_in
from ignite_trackers.runs.log_formats import format_of
from ignite_trackers.runs.settings import settings_in
from ignite_trackers.storage.fields import parse_launch
from ignite_trackers.storage.history import History
from ignite_trackers.storage.source import Bookmark, Budget, Rewritten

MOST_BYTES = 200 * 10**6
_MOST_CAUSES = 3
_NO_NUMBER = "which is no plain number such as -1234.5"
_TRAINERS_SETTINGS = ("max_steps", "num_train_epochs", "train_batch_size")


class LogSource:
    """A curve that goes back to an earlier step was restarted, and hides what it had from there on.

    Args:
        location: the file, or the folder whose log it is.
    """

    def __init__(self, path: Path, location: Path) -> None:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ValueError(f"{path} has {size // 10**6:,} MB. A log may have {MOST_BYTES // 10**6}, so split it.")
        self._path = path
        self._format = format_of(path)
        self._bookmark = Bookmark(path)
        self._history = History(location if location.is_dir() else path.parent)
        self._history.path = location
        self._is_closed = False  # Whether more text could change what the last text meant.
        self._last_steps: dict[str, int] = {}
        self._step = 0
        self._keys_at_step: set[str] = set()
        self._epoch_name: str | None = None
        self._epoch = math.inf
        self._offset = 0  # For steps that begin anew in each epoch.
        self._counts: Counter[str] = Counter()
        self._faults: dict[int, str] = {}
        self._texts: dict[str, dict[int, str]] = {}  # The cells that are no numbers, by column and line.

    def read(self, budget: Budget) -> History:
        """It takes all, whatever the budget, since some formats can only be parsed whole."""
        history = self._history
        if history.path.is_dir() and logs_in(history.path).logs != [self._path]:
            raise Rewritten  # Such as by a later checkpoint.
        with self._bookmark.open() as file:
            if data := file.read():
                if self._is_closed:
                    raise Rewritten
                self._take(data.decode("utf-8-sig", errors="replace"))
                self._bookmark.offset += len(data)
        history.damage = self._damage()
        if history.damage and not history.lines:
            raise ValueError(history.damage[0].removesuffix(" The rest was read."))
        if not history.lines and (self._texts or self._counts["stepless"]):
            raise ValueError(f"{self._path} is no log of a training: no row has a step and a number.")
        history.remarks = self._remarks()
        history.config = history.config or self._settings()
        history.launch = self._launch()
        return history

    def _take(self, text: str) -> None:
        try:
            for number, row in self._format.rows(text):
                if fault := row if isinstance(row, str) else self._add(number, row):
                    self._faults[number] = fault
        except ValueError as error:
            raise ValueError(f"{self._path} can't be read: {error}.") from None
        self._is_closed = self._format.is_whole or not text.endswith("\n")

    def _add(self, number: int, row: Row) -> str | None:
        """Gives what is wrong with the row."""
        cleaned = self._format.dialect.clean(row)
        self._counts["summaries"] += bool(row) and not cleaned
        row = cleaned
        step = row.pop(self._format.step, None)
        if step is None:
            self._counts["stepless"] += bool(row)
            return None
        if isinstance(step, str) or not (abs(step) <= 2**53 and step.is_integer()):
            return f"{self._format.step} is {str(step)[:30]!r}, which is no whole number in plain digits"
        scalars = {}
        for name, cell in row.items():
            if isinstance(cell, str):
                self._texts.setdefault(name, {})[number] = cell[:30]
            else:
                scalars[name] = cell
        if scalars:
            self._add_points(int(step), scalars)
        return None

    def _add_points(self, step: int, scalars: dict[str, float]) -> None:
        last_steps = self._last_steps
        if not self._epoch_name and not scalars.keys() <= last_steps.keys():
            self._epoch_name = column_among(scalars, ["epoch"])
        epoch = scalars.get(self._epoch_name or "", self._epoch)
        if step != self._step:
            self._step = step
            self._keys_at_step = set()
        behind = [key for key in scalars if last_steps.get(key, -math.inf) > step + self._offset]
        behind = [key for key in behind if key != self._epoch_name]
        if behind and epoch > self._epoch:
            self._offset = max(map(last_steps.__getitem__, behind)) + (step == 0)
        elif behind:
            if epoch < self._epoch:  # A restart. The offset belonged to the launch before it.
                self._offset = 0
            self._go_back(behind, step + self._offset)
        step += self._offset
        self._keys_at_step.update(scalars)
        self._epoch = epoch
        if self._epoch_name and last_steps.get(self._epoch_name, -math.inf) >= step:
            scalars.pop(self._epoch_name, None)  # Every row names it, and several may share a step.
        self._counts["repeated"] += any(last_steps.get(key) == step for key in scalars)
        last_steps.update(dict.fromkeys(scalars, step))
        self._history.add({"step": step, "scalars": scalars})

    def _go_back(self, behind: list[str], step: int) -> None:
        """A training loss that goes back ends all curves of its launch. A job that only validates ends just its own."""
        if self._format.dialect.has_one_axis and any(map(sounds_like_training_loss, behind)):
            # The rows just before may be the new launch's too, if they have this step.
            behind = [key for key, last in self._last_steps.items() if last >= step + (key in self._keys_at_step)]
        for key in behind:
            self._history.rewind(key, step)
            self._last_steps[key] = step - 1

    def _damage(self) -> list[str]:
        faults = dict(self._faults)
        for name in filter(self._last_steps.__contains__, self._texts):
            for number, cell in self._texts[name].items():
                faults.setdefault(number, f"{name!r} is {cell!r}, {_NO_NUMBER}")
        if not faults:
            return []
        unit = self._format.unit
        first_lines = {cause: number for number, cause in sorted(faults.items(), reverse=True)}
        causes = [
            f"In {unit} {first_lines[cause]}, {cause}." for cause in sorted(first_lines, key=first_lines.__getitem__)
        ]
        where = some_of([f"{unit} {number}" for number in sorted(faults)])
        return [f"{self._path} is damaged at {where}. {' '.join(causes[:_MOST_CAUSES])} The rest was read."]

    def _remarks(self) -> list[str]:
        step = self._format.step
        remarks = self._history.about_hidden()
        texts = [
            f"{name!r} (such as {next(iter(cells.values()))!r})"
            for name, cells in self._texts.items()
            if name not in self._last_steps
        ]
        if texts:
            remarks.append(f"In {self._path}, these hold no plain numbers and are left out: {some_of(texts)}.")
        if count := self._counts["stepless"]:
            remarks.append(f"{count:,} row(s) of {self._path} have no {step!r}, and are left out.")
        if count := self._counts["repeated"]:
            remarks.append(f"{count:,} row(s) of {self._path} repeat a curve's last {step!r}. All are kept.")
        if self._offset:
            remarks.append(f"In {self._path}, {step!r} begins anew in each epoch, so it is counted on.")
        return remarks

    def _settings(self) -> Row:
        state = self._format.state
        trial = state.get("trial_params")
        own = {name: state[name] for name in _TRAINERS_SETTINGS if name in state}
        return settings_in(
            self._path.parent, {**own, **(trial if isinstance(trial, dict) else {})}, self._history.damage
        )

    def _launch(self) -> Row:
        """Only a `Trainer` says how far it had to go. One that was stopped early still writes its summary."""
        state = self._format.state
        seen = self._path.stat().st_mtime
        launch = parse_launch({"seen": seen, "step": state.get("global_step"), "total": state.get("max_steps")}, [])
        has_ended = (launch["step"] or 0) >= (launch["total"] or math.inf) or (state and self._counts["summaries"])
        epochs = [[0, 0], [1, 1]] if self._format.step.lower() in ("epoch", "epochs") else None
        return {**launch, "epochs": epochs, "status": "finished" if has_ended else "unknown"}
