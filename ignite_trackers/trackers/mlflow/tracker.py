"""The MLflow destination."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ignite_trackers.core.errors import announce
from ignite_trackers.core.libraries import if_imported, import_extra, require_extra
from ignite_trackers.core.record import Record
from ignite_trackers.storage.layout import new_run_id
from ignite_trackers.storage.run_format import NOTHING, POINTS
from ignite_trackers.trackers.base import BaseTracker, RunInfo
from ignite_trackers.trackers.mlflow.rows import MLflowRows
from ignite_trackers.trackers.mlflow.store import check_server

_ID_TAG = "ignite_trackers.run_id"
_STATUSES = {"failed": "FAILED", "interrupted": "KILLED", "pruned": "KILLED"}


class MLflowTracker(BaseTracker):
    """Logs to MLflow, with the `mlflow` extra.

    It joins the active run if it is given no experiment, URI or id, and leaves that open. Otherwise it starts a run,
    which a resume continues, and ends it with the true status.

    Args:
        experiment: its name; by default MLflow's current one. It is made if it is new.
        tracking_uri: by default MLflow's setting, or else `mlflow.db` in the working directory.
        run_id: a run of MLflow's to continue; by default `MLFLOW_RUN_ID`.
        name, tags: those of the run. The name is by default the logger's, or its folder's.

    Example:
        >>> tracker = MLflowTracker("digits", tags={"stage": "baseline"})
        >>> logger = TrackerLogger("runs/a", ["jsonl", tracker], rank=1)
    """

    flush_secs = 1.0

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        require_extra("mlflow", "mlflow")
        if not isinstance(tags or {}, Mapping):
            raise TypeError(f"MLflow's tags must be a dict, not {type(tags).__name__}")
        # MLflow keeps the active run for each thread, so ours couldn't see it.
        active_run = if_imported("mlflow", "active_run")
        active = active_run() if active_run and not (experiment or tracking_uri) else None
        self._is_joined = active is not None and run_id in (None, active.info.run_id)
        self._given_id = run_id or (active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID"))
        is_set = if_imported("mlflow", "is_tracking_uri_set")
        set_uri = if_imported("mlflow", "get_tracking_uri")() if is_set and is_set() else None
        self._uri = os.fspath(tracking_uri or set_uri or os.environ.get("MLFLOW_TRACKING_URI") or "")
        self._default_uri = f"sqlite:///{Path.cwd() / 'mlflow.db'}"
        self.secrets = list(filter(None, [urlsplit(self._uri).password]))
        self._experiment = experiment
        self._name = name
        self._tags = {str(key): str(value) for key, value in (tags or {}).items()}
        self._client: Any = None
        self._rows: MLflowRows | None = None
        self._our_id: str | None = None
        self._run_id: str | None = None
        self._status = "FINISHED"
        self._status_before: str | None = None  # A job that only adds scores leaves the status as it was.
        self._only_adds = False

    @property
    def run_id(self) -> str | None:
        """MLflow's id of the run, once the first record has reached it."""
        return self._run_id or self._given_id

    def open_run(self, run: RunInfo) -> None:
        """Find the run or start it."""
        self._only_adds = run.replaces in (POINTS, NOTHING)
        if self._rows and (self._given_id or run.run_id == self._our_id):
            return
        self.close()
        client = self._connect(run)
        found = client.get_run(self._given_id) if self._given_id else self._find_or_start(run)
        run_id = found.info.run_id
        self._status_before = None if found.info.status == "RUNNING" else found.info.status
        if not self._is_joined:
            client.update_run(run_id, "RUNNING")
        rows = MLflowRows(client, run_id, run.errors)
        rows.set_tags({**run.masker.config(self._tags), **({"mlflow.runName": self._name} if self._name else {})})
        self._our_id = run.run_id
        self._run_id = run_id
        self._rows = rows

    def write(self, record: Record) -> None:
        """Metrics wait for `flush`, and all else is sent at once."""
        if self._rows is None:
            self.open_run(RunInfo(Path.cwd(), Path.cwd(), new_run_id()))
        assert self._rows
        self._rows.write(record)

    def flush(self) -> None:
        """Send the metrics in batches."""
        if self._rows:
            self._rows.flush()

    def is_record_error(self, error: BaseException) -> bool | None:
        """What MLflow refuses is dealt with value by value, so any other error of its own is an outage."""
        return False if hasattr(error, "error_code") else super().is_record_error(error)

    def unsaved(self) -> int:
        """The records whose metrics are still waiting."""
        return self._rows.waiting if self._rows else 0

    def set_outcome(self, status: str, error: BaseException | None) -> None:
        """It becomes the run's status."""
        self._status = _STATUSES.get(status, "FINISHED")

    def close(self) -> None:
        """End the run, unless it is the user's."""
        if self._rows:
            self._rows.flush()
            if not self._is_joined:
                check_server(self._client.tracking_uri)
                self._client.set_terminated(self._run_id, (self._only_adds and self._status_before) or self._status)
            self._rows = None

    def _connect(self, run: RunInfo) -> Any:
        check_server(self._uri)
        if self._client is None:
            self._client = import_extra("mlflow", "mlflow").MlflowClient(self._uri or self._default_uri)
            if not self._uri:
                announce(
                    f"MLflow has no tracking URI, so it logs to {self._default_uri}. "
                    "To see it, install the full mlflow package and run `mlflow ui` there."
                )
        return self._client

    def _find_or_start(self, run: RunInfo) -> Any:
        """The store chooses a run's id, so ours is kept in a tag."""
        experiment_id = self._experiment_id()
        quoted = run.run_id.replace("'", "")
        found = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{quoted}'", max_results=1)
        name = self._name or run.name or self.run_name or None
        return found[0] if found else self._client.create_run(experiment_id, tags={_ID_TAG: quoted}, run_name=name)

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if (experiment := self._client.get_experiment_by_name(name)) is not None:
            return str(experiment.experiment_id)
        # Beside a local database, and not in whatever the working directory is by now.
        uri = self._client.tracking_uri
        beside = (
            Path(uri.removeprefix("sqlite:///")).resolve().with_name("mlruns") if uri.startswith("sqlite:///") else None
        )
        return str(self._client.create_experiment(name, beside and beside.as_uri()))
