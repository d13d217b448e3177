"""Records as the metrics, params, tags and artifacts of an MLflow run, ours or that of Ignite's logger."""

import functools
import io
import json
import re
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.record import Record
from ignite_trackers.media.tabular import MediaCell, TableData
from ignite_trackers.storage.disk import safe_name
from ignite_trackers.storage.layout import FILES, MEDIA
from ignite_trackers.trackers.mlflow.names import MLflowNames
from ignite_trackers.trackers.mlflow.store import check_server

_KINDS = ("metrics", "params", "tags", "media")
_METRICS_PER_BATCH = 1000
_LONGEST_VALUE = 5000


def is_refusal(error: BaseException) -> bool:
    """MLflow raises the same class for a value that it won't take and for an outage."""
    return getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")


class MLflowRows:
    """Gathers metrics until `flush`, since a call for 1,000 costs little more than one for 50.

    Attributes:
        waiting: how many records it has gathered.
    """

    def __init__(self, client: Any, run_id: str, errors: ErrorReporter) -> None:
        self.waiting = 0
        self._client = client
        self._run_id = run_id
        self._errors = errors
        self._entities = import_extra("mlflow.entities", "mlflow")
        self._names = {kind: MLflowNames(client, run_id, kind, errors) for kind in _KINDS}
        self._metrics: list[Any] = []
        self._sent: tuple[Any, set[str]] = (None, set())  # Of a record that is tried again, these media are done.

    def write(self, record: Record) -> None:
        if len(self._metrics) + len(record.scalars) > _METRICS_PER_BATCH:
            self.flush()
        findings = (record.notes or {}).get("findings", ())
        if record.media or record.config is not None or findings:
            check_server(self._client.tracking_uri)
        if record.config is not None:
            self._log_params(record.config)
        for finding in findings:
            self.set_tags({f"findings/{safe_name(finding['kind'])}": finding["message"][:_LONGEST_VALUE]})
        self._log_media(record)
        # With the record's own time, the store takes a batch that is sent twice only once.
        time = int(record.time * 1000)
        names = self._names["metrics"].of(record.scalars)
        pairs = zip(names, record.scalars.values(), strict=True)
        self._metrics += [self._entities.Metric(name, value, time, record.step) for name, value in pairs]
        self.waiting += bool(names)

    def flush(self) -> None:
        if self._metrics:
            check_server(self._client.tracking_uri)
            self._send_apart_if_refused("metrics", self._metrics)
        self._metrics = []
        self.waiting = 0

    def set_tags(self, tags: dict[str, str]) -> None:
        for name, value in zip(self._names["tags"].of(tags), tags.values(), strict=True):
            self._unless_refused(name, functools.partial(self._client.set_tag, self._run_id, name, value))

    def _send_apart_if_refused(self, kind: str, entities: list[Any]) -> None:
        keys = list(dict.fromkeys(entity.key for entity in entities))

        def send() -> None:
            self._client.log_batch(self._run_id, **{kind: entities}, synchronous=True)

        if len(keys) == 1:
            self._unless_refused(keys[0], send)
            return
        try:
            send()
        except Exception as error:
            if not is_refusal(error):
                raise
            first_half = set(keys[: len(keys) // 2])
            for is_first in (True, False):
                self._send_apart_if_refused(kind, [each for each in entities if (each.key in first_half) == is_first])

    def _unless_refused(self, key: str, send: Callable[[], object]) -> None:
        try:
            send()
        except Exception as error:
            if not is_refusal(error):
                raise
            self._errors.report(("MLflow", key), f"MLflow refused {key!r}, and has the other values: {error}", error)

    def _log_params(self, config: dict[str, Any]) -> None:
        """A param can't change, so a resume's new value goes into a tag."""
        rows = dict(config_rows(config))
        values = (str(value)[:_LONGEST_VALUE] for value in rows.values())
        params = dict(zip(self._names["params"].of(rows), values, strict=True))
        stored = self._client.get_run(self._run_id).data.params
        if new := [self._entities.Param(name, value) for name, value in params.items() if name not in stored]:
            self._send_apart_if_refused("params", new)
        for name, value in params.items():
            if stored.get(name, value) != value:
                self.set_tags({f"changed/{name}": value})
                message = f"MLflow can't change the param {name!r}, so its new value is in the tag 'changed/{name}'."
                self._errors.announce_once("MLflow params", message)

    def _log_media(self, record: Record) -> None:
        if self._sent[0] is not record.scalars:
            self._sent = (record.scalars, set())
        for key in [key for key in record.media if key not in self._sent[1]]:
            self._unless_refused(key, lambda key=key: self._log_one(key, record.media[key], record))  # type: ignore[misc]
            self._sent[1].add(key)

    def _log_one(self, key: str, media: Any, record: Record) -> None:
        (name,) = self._names["media"].of([key])
        stem = f"{MEDIA}/{safe_name(name)}/{record.step}"
        if media.kind in ("image", "curve"):
            picture = _open(media.data if media.kind == "image" else media.curve.draw().data)
            image_key = re.sub(r"[^a-zA-Z0-9_./ -]", "_", name)[-150:]  # It becomes part of a file's name.
            self._client.log_image(
                self._run_id,
                picture,
                key=image_key,
                step=record.step,
                timestamp=int(record.time * 1000),
                synchronous=True,
            )
        if media.kind in ("table", "curve"):
            self._log_table(stem, media.table if media.kind == "table" else media.curve.as_table())
        elif media.kind == "file":
            self._upload(f"{FILES}/{safe_name(key)}", media.data)
        elif media.kind == "text":
            self._upload(f"{stem}.{'md' if media.markdown else 'txt'}", media.text.encode())
        elif media.suffix is None:
            self._upload(f"{stem}.json", json.dumps(media.metadata()).encode())
        elif media.kind != "image":
            self._upload(f"{stem}.{safe_name(media.suffix)}", media.data)
        if media.caption:
            self._upload(f"{stem}.caption.txt", media.caption.encode())

    def _log_table(self, stem: str, table: TableData) -> None:
        """`log_table` adds to a file that is there, so a step that is logged again would double its rows."""
        if any(
            each.path == f"{stem}.json" for each in self._client.list_artifacts(self._run_id, stem.rpartition("/")[0])
        ):
            stem = f"{stem}_{uuid.uuid4().hex[:6]}"
        columns: dict[str, list[Any]] = {name: [] for name in table.columns}
        for number, name in enumerate(table.columns):
            cells = [row[number] for row in table.rows]
            # MLflow shows pictures only in a column that has nothing else.
            has_only_pictures = all(getattr(cell, "kind", "") == "image" for cell in cells)
            for index, cell in enumerate(cells):
                if has_only_pictures:
                    cell = _open(cell.data)
                elif isinstance(cell, MediaCell):
                    self._upload(path := f"{stem}_cells/{index}_{number}.{safe_name(cell.suffix)}", cell.data)
                    cell = path
                columns[name].append(cell)
        self._client.log_table(self._run_id, columns, f"{stem}.json")

    def _upload(self, path: str, data: bytes) -> None:
        folder, _, name = path.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_bytes(data)
            self._client.log_artifact(self._run_id, str(Path(scratch, name)), folder)


def _open(png: bytes) -> Any:
    import PIL.Image

    return PIL.Image.open(io.BytesIO(png), formats=["PNG"])
