"""The Weights & Biases destination."""

import errno
import inspect
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import ErrorReporter, announce, describe
from ignite_trackers.core.libraries import import_extra, require_extra
from ignite_trackers.core.record import Record
from ignite_trackers.storage.layout import new_run_id
from ignite_trackers.storage.manifest import manifest_fields
from ignite_trackers.trackers.base import BaseTracker, RunInfo
from ignite_trackers.trackers.wandb.rows import BY_USER, WandbRows

_LEAST_FREE_BYTES = 2**20
_RESUMES_OFFLINE_SINCE = (0, 32)
_OFFLINE_ADVICE = 'Or log with WandbTracker(mode="offline"), or send the run later with `ignite-trackers replay`.'


class WandbTracker(BaseTracker):
    """Logs to Weights & Biases, with the `wandb` extra.

    It joins `run`, or the run that `wandb.init` has started if it is given no settings, and leaves that run open.
    Otherwise it starts a run under the logger's run id, which a resume continues, and finishes it at `close`.

    Args:
        project, entity, group, name, tags, mode, config: as for `wandb.init`, which also gets any other keyword.
            The name is by default the logger's.

    Example:
        >>> tracker = WandbTracker(project="digits", tags=["baseline"], mode="offline")
        >>> with TrackerLogger("runs/a", ["tensorboard", tracker]) as logger:
        ...     logger.log({"loss": 0.5}, step=1)
    """

    close_secs = 900.0  # Finishing uploads what is left, in one call, and shows its progress.

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: list[str] | None = None,
        mode: str | None = None,
        config: Any = None,
        run: Any = None,
        **init_options: Any,
    ) -> None:
        require_extra("wandb", "wandb")
        if project and re.search(r"[/\\#?%:]", project):
            raise ValueError(f"A W&B project's name can't hold any of / \\ # ? % :, unlike {project!r}")
        if mode not in (None, "online", "offline", "disabled", "shared"):
            raise ValueError(f"mode must be 'online', 'offline', 'disabled' or 'shared', not {mode!r}")
        tags = [tags] if isinstance(tags, str) else tags
        given = {"project": project, "entity": entity, "group": group, "name": name, "tags": tags, "mode": mode}
        self._options = {key: value for key, value in {**given, **init_options}.items() if value is not None}
        self._config = None if config is None else plain_config(config, ErrorReporter())
        self._joined = run or self._active_run()
        self._rows: WandbRows | None = None
        self._exit_code = 0

    @property
    def run(self) -> Any:
        """The W&B run, once the first record has reached it."""
        return self._rows.run if self._rows else self._joined

    def _active_run(self) -> Any:
        return None if self._options else getattr(sys.modules.get("wandb"), "run", None)

    def open_run(self, run: RunInfo) -> None:
        if self._rows:
            return  # W&B can't take rows back.
        self._joined = self._joined or self._active_run()
        self._rows = WandbRows(self._joined or self._start(run), run.errors, BY_USER if self._joined else None)
        if self.run.offline and self.run.id == manifest_fields(run.folder).get("run_id"):
            run.errors.attempt("Reading the stored run's best values", self._rows.best.add_stored, run.folder)
        if self._config:
            self._rows.write(Record(0, config=run.masker.config(self._config)))
            run.masker.announce()

    def _start(self, run: RunInfo) -> Any:
        wandb = import_extra("wandb", "wandb")
        options = {"name": run.name, "reinit": "create_new", **self._options}
        options.setdefault("dir", os.environ.get("WANDB_DIR") or run.folder)
        given = options.pop("settings", None) or {}
        settings = dict(given if isinstance(given, dict) else given.model_dump(exclude_unset=True))

        def is_set(*names: str) -> bool:
            return any(
                name in options or settings.get(name) or os.environ.get(f"WANDB_{name.upper()}") for name in names
            )

        mode = options.get("mode") or settings.get("mode") or wandb.setup().settings.mode
        is_online = mode in ("online", "shared")
        can_resume = is_online or _release(wandb) >= _RESUMES_OFFLINE_SINCE
        # Offline too: without it, `wandb sync` writes this launch's rows over those of the one before.
        if can_resume and not is_set("resume", "resume_from", "fork_from", "sweep_id"):
            options["resume"] = "allow"
        # The user or a sweep may have chosen the run, and rewinding one takes its id from `resume_from`.
        if not is_set("id", "run_id", "sweep_id", "resume_from"):
            options["id"] = run.run_id if can_resume else _id_for_one_launch(run, Path(options["dir"]))
        if run.masker.arguments(sys.argv) != sys.argv:  # W&B's metadata would hold the command as it was typed.
            settings["x_disable_meta"] = True
            announce("The command holds a secret, so W&B's own metadata, which includes it, is turned off.")
        try:
            if is_online:
                _check_key(wandb, settings)
            return wandb.init(**options, settings=settings)
        except wandb.errors.CommError as error:
            # W&B's service would hold the id as "in use", and refuse every later try.
            if wandb.setup().most_recent_active_run is None:
                wandb.teardown()
            raise ConnectionError(
                f"W&B can't be reached ({describe(error)}). Check the network. {_OFFLINE_ADVICE}"
            ) from None

    def write(self, record: Record) -> None:
        if self._rows is None:
            self.open_run(RunInfo(Path.cwd(), Path.cwd(), new_run_id()))
        assert self._rows
        # On a full disk, W&B drops rows without a word.
        if not self._rows.run.disabled:
            os.makedirs(self._rows.run.dir, exist_ok=True)
            if shutil.disk_usage(self._rows.run.dir).free < _LEAST_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._rows.run.dir)
        self._rows.write(record)

    def set_outcome(self, status: str, error: BaseException | None) -> None:
        self._exit_code = 1 if status in ("failed", "interrupted") else 0

    def close(self) -> None:
        rows = self._rows
        self._rows = None
        if rows and not self._joined:
            rows.run.finish(self._exit_code)


def _release(wandb: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", wandb.__version__)[:2]))


def _id_for_one_launch(run: RunInfo, folder: Path) -> str:
    """For a client that can't continue a run offline. Under one id, a later launch would replace the first."""
    if not (run.resume_after or run.replaces or any(folder.glob(f"wandb/*run-*-{run.run_id}"))):
        return run.run_id
    own_id = f"{run.run_id}-{new_run_id()[:6]}"
    announce(f"This W&B can't continue a run offline, so this launch is the run {own_id} there. Version 0.32 can.")
    return own_id


def _check_key(wandb: Any, settings: dict[str, Any]) -> None:
    """`wandb.init` would ask for a key on the terminal, from the background and in the middle of training."""
    if settings.get("api_key") or wandb.run:
        return
    can_stay_silent = "prompt" in inspect.signature(wandb.login).parameters
    if not (wandb.login(prompt=False, verify=False) if can_stay_silent else wandb.api.api_key):
        raise PermissionError(f"W&B has no API key. Run `wandb login`, or set WANDB_API_KEY. {_OFFLINE_ADVICE}")
