"""The ClearML destination."""

import io
import json
import logging
import math
from typing import Any

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.libraries import if_imported, require_extra
from ignite_trackers.core.record import Record
from ignite_trackers.media.tabular import MediaCell, TableData
from ignite_trackers.storage.disk import safe_name
from ignite_trackers.trackers.base import BaseTracker, RunInfo

_ALL = -1  # By default ClearML keeps only a series' last five pictures.


class ClearMLTracker(BaseTracker):
    """Logs to the ClearML task that you have started, with the `clearml` extra, and leaves that open.

    It starts no task, because `Task.init` reseeds torch and takes over signals and the exception hook. A key such as
    `loss-train/ce` is the series `ce` of the chart `loss-train`. ClearML would store NaN and infinity as 0, so they
    become a 1 in the series `ce (not finite)`.

    Args:
        project: the project that the task is expected in. If it is in another, there is a notice.
        task: by default `Task.current_task()`.
        name: a new name for the task.

    Example:
        >>> ClearMLTracker("digits")
        Traceback (most recent call last):
        ValueError: ClearMLTracker needs your own task...
    """

    def __init__(self, project: str | None = None, *, task: Any = None, name: str | None = None) -> None:
        from ignite_trackers.core.ranks import global_rank  # It needs torch, which reading runs doesn't.

        require_extra("clearml", "clearml")
        tasks = if_imported("clearml", "Task")
        self._task = task or (tasks and tasks.current_task())
        self._advice = (
            "ClearMLTracker needs your own task, since starting one takes over signals and hooks. First call "
            f"clearml.Task.set_random_seed(None), and then Task.init({project or 'PROJECT'!r}, {name or 'NAME'!r})."
        )
        if self._task is None and global_rank() == 0:  # Other ranks usually have no task, and write nothing.
            raise ValueError(self._advice)
        self._project = project
        self._name = name
        self._errors = ErrorReporter()

    def open_run(self, run: RunInfo) -> None:
        """Name the task, if that was asked for."""
        if self._task is None:
            raise ValueError(self._advice)
        self._errors = run.errors
        if self._name:
            self._task.set_name(self._name)
        if self._project and (actual := self._task.get_project_name()) not in (None, self._project):
            run.errors.announce_once(
                "ClearML", f"The ClearML task is in {actual!r} and stays there, not in {self._project!r}."
            )

    def write(self, record: Record) -> None:
        """Hand each value to ClearML, which sends them in the background."""
        logger = self._task.get_logger()
        if record.config is not None:
            self._task.update_parameters({f"config/{key}": str(value) for key, value in config_rows(record.config)})
        for finding in (record.notes or {}).get("findings", ()):
            logger.report_text(f"{finding['kind']}: {finding['message']}", logging.WARNING, print_console=False)
        iteration = self._step_without_offset(record)
        for key, value in record.scalars.items():
            title, series = _title_and_series(key)
            if math.isfinite(value):
                logger.report_scalar(title, series, value, iteration)
            else:
                logger.report_scalar(title, f"{series} (not finite)", 1, iteration)
        for key, media in record.media.items():
            self._errors.attempt(
                f"Logging {key!r} to ClearML", self._report, logger, key, media, record.step, iteration
            )

    def set_outcome(self, status: str, error: BaseException | None) -> None:
        """The task's status is ClearML's own business, but it hears of another rank's error only from here."""
        if status in ("failed", "interrupted") and self._task is not None:
            self._task.get_logger().report_text(f"The run ended as {status}.", logging.ERROR, print_console=False)

    def close(self) -> None:
        """Wait until ClearML has sent it all."""
        if self._task is not None:
            self._task.flush(wait_for_uploads=True)

    def _step_without_offset(self, record: Record) -> int:
        """A continued task adds its offset to each step. Setting that to 0 would move the user's own reports."""
        offset = int(self._task.get_initial_iteration())
        if offset:
            self._errors.announce_once(
                "ClearML's offset",
                f"The ClearML task adds {offset} to each iteration, so that is taken off the steps that it gets. "
                "To continue a task with no offset, pass continue_last_task=0 to Task.init.",
            )
        return record.step - offset

    def _report(self, logger: Any, key: str, media: Any, step: int, iteration: int) -> None:
        title, series = _title_and_series(key)
        match media.kind:
            case "text":
                logger.report_text(f"{key} at step {step}: {media.text}", print_console=False)
            case "histogram":
                edges = [f"{edge:.6g}" for edge in media.bins.edges[:-1]]
                if media.bins.counts:
                    logger.report_histogram(title, series, media.bins.counts, iteration, xlabels=edges)
            case "curve":
                curve = media.curve
                points = [point for point in zip(curve.x, curve.y, strict=True) if math.isfinite(sum(point))]
                logger.report_scatter2d(title, series, points, iteration, curve.x_label, curve.y_label)
            case "table":
                logger.report_table(title, series, iteration, _rows_of(logger, media.table, title, series, iteration))
            case "file":
                self._task.upload_artifact(safe_name(key), media.data, serialization_function=bytes, preview="")
            case _:
                data = json.dumps(media.metadata()).encode() if media.suffix is None else media.data
                _report_file(logger, title, series, iteration, data, media.suffix or "json")
        if media.caption:
            logger.report_text(f"{key} at step {step}: {media.caption}", print_console=False)


def _title_and_series(key: str) -> tuple[str, str]:
    title, _, series = key.partition("/")
    return (title, series) if title and series else (key, key)


def _report_file(logger: Any, title: str, series: str, step: int, data: bytes, suffix: str) -> None:
    """ClearML makes folders of the title and the series."""
    stream = io.BytesIO(data)
    extension = f".{safe_name(suffix)}"
    logger.report_media(
        safe_name(title), safe_name(series), step, stream=stream, file_extension=extension, max_history=_ALL
    )


def _rows_of(logger: Any, table: TableData, title: str, series: str, step: int) -> list[list[Any]]:
    """A table is drawn by Plotly, which reads tags. Its pictures and sounds are samples of their own."""

    def shown(cell: Any, row: int, column: str) -> Any:
        if isinstance(cell, MediaCell):
            name = safe_name(f"{series}_{row}_{column}")
            _report_file(logger, title, name, step, cell.data, cell.suffix)
            return name
        if isinstance(cell, str):
            return cell.replace("&", "&amp;").replace("<", "&lt;")
        return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell

    rows = [
        [shown(cell, index, name) for cell, name in zip(row, table.columns, strict=True)]
        for index, row in enumerate(table.rows)
    ]
    return [[shown(name, 0, name) for name in table.columns], *rows]
