"""The calls that a monitor gets. `Monitor` adds what it can do in return."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from ignite.engine import Engine

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.windows.means import Means
from ignite_trackers.windows.window import Window


class MonitorHooks:
    """Each does nothing by default.

    Attributes:
        is_default: whether `setup_tracking` chose it, and not the user.
    """

    is_default = False

    def after_batch(self, engine: Engine) -> None:
        """Called for each but the last batch of a step that has several, while that is `engine.state.batch`."""

    def before_close(self, engine: Engine) -> None:
        """The last chance to `measure` something for the window. Called on the training thread."""

    def before_save(self, engine: Engine) -> None:
        """Like `before_close`, for an open window that is checkpointed, or cut short by an error."""

    def on_abort(self, engine: Engine) -> None:
        """Called when the logger closes in the middle of a run, as after an error, before `before_save`."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values that travel in the logger's checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back the result of `state_dict`."""

    def on_window(self, means: Means) -> Mapping[str, Any] | None:
        """Called once for each window, in order, on every rank and off the training thread. The result is logged."""
        return None

    def current_values(self, tag: str) -> Mapping[str, Any] | None:
        """Values to log that this process has right now. Called on the training thread, when a handler writes."""
        return None

    def summarize(self, means: Means, tag: str, notes: dict[str, Any]) -> Mapping[str, Any] | None:
        """Values to log for all windows since a handler's last write, taken as one. It may add to the record's notes.

        Unlike `on_window`, it is called for each handler, and only where that writes.
        """
        return None

    def on_clock_tick(self) -> None:
        """Called four times a second during a run, in the background, even if training is stuck. Don't block in it."""

    def on_rank_message(self, content: Any) -> None:
        """Called in the background with what this kind of monitor on any rank has given to `send_to_readers`."""


class _Shown(threading.local):
    """The window that this thread is showing to a monitor, if any."""

    window: Window | None = None


shown = _Shown()


def overrides(monitor: MonitorHooks, hook: str) -> bool:
    return hook in vars(monitor) or getattr(type(monitor), hook) is not getattr(MonitorHooks, hook)


def call_hook(monitor: MonitorHooks, hook: str, *args: Any) -> dict[str, Any] | None:
    try:
        returned = getattr(monitor, hook)(*args)
    except SystemExit as error:
        raise RuntimeError(f"{hook} called sys.exit. To end a run, call the engine's terminate()") from error
    if returned is not None and not isinstance(returned, Mapping):
        raise TypeError(f"{hook} must return a mapping of keys to values, or None, not a {type(returned).__name__}")
    return dict(returned) if returned else None


def call_each(monitors: Iterable[MonitorHooks], hook: str, errors: ErrorReporter, *args: Any) -> list[dict[str, Any]]:
    """Call a hook on this thread. Gives the values of those that returned some."""
    having = [monitor for monitor in monitors if overrides(monitor, hook)]
    return list(filter(None, [errors.attempt(type(each).__name__, call_hook, each, hook, *args) for each in having]))


def show_window(monitor: MonitorHooks, window: Window) -> dict[str, Any] | None:
    if not window.is_read or not window.keys:
        return None
    shown.window = window
    try:
        return call_hook(monitor, "on_window", Means(window))
    finally:
        shown.window = None
