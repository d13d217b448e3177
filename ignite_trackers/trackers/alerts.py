"""Sends findings to people."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ignite_trackers.core.errors import describe
from ignite_trackers.core.finding import URGENT_KINDS, Finding, stored_finding
from ignite_trackers.core.keys import as_patterns, is_diagnostic, may_be_undefined
from ignite_trackers.core.libraries import import_extra
from ignite_trackers.core.record import Record
from ignite_trackers.trackers.base import BaseTracker

_BURST = 5
_SECONDS_PER_ALERT = 60.0
_MOST_WAITING = 100
_MOST_SUMMED_UP = 5


class AlertTracker(BaseTracker):
    """Sends each finding to functions, and with the `alerts` extra to Apprise URLs, as for Slack or e-mail.

    After five alerts it sends one a minute, which sums up those that were held back. The first NaN, stall and failure
    always go at once. The URLs are stored nowhere, and are masked in the config and the command.

    Args:
        targets: functions that take a `Finding`, and URLs.
        kinds: the kinds of finding to send; by default all.

    Example:
        >>> with TrackerLogger("runs/a", ["jsonl", AlertTracker(lambda finding: print(finding.kind))]) as logger:
        ...     logger.log({"loss": float("nan")}, step=1)
        nonfinite
    """

    flush_secs = 0

    def __init__(self, *targets: Callable[[Finding], object] | str, kinds: str | Iterable[str] | None = None) -> None:
        if not targets or not all(isinstance(target, str) or callable(target) for target in targets):
            raise TypeError("AlertTracker takes one or more functions or Apprise URLs, each as an argument of its own")
        self.secrets = [target for target in targets if isinstance(target, str)]
        self._targets = [_Target(self._sender(target, number)) for number, target in enumerate(targets, 1)]
        self._kinds = None if kinds is None else as_patterns(kinds, "kinds")
        self._seen: set[str] = set()
        self._unexplained: list[Finding] = []
        self._alerted_key = ""  # That of a NaN which went out without a monitor's finding.
        self._held: list[Finding] = []
        self._allowance = (float(_BURST), time.monotonic())

    def write(self, record: Record) -> None:
        """Queue the record's findings, which `flush` sends."""
        findings = [stored_finding(each) for each in (record.notes or {}).get("findings", ())]
        self._seen.update((record.notes or {}).get("ignored", ()))
        # A monitor's finding on a record's NaN says more, and may come just behind that record.
        if "nonfinite" not in self._seen and not self._unexplained:
            self._unexplained = _first_nonfinite(record)
        for finding in findings:
            if finding.kind == "nonfinite":
                self._unexplained = []
            if not (finding.kind == "nonfinite" and self._alerted_key.endswith(f"/{finding.key}")):
                self._take(finding)

    def _take(self, finding: Finding) -> None:
        is_urgent = finding.kind in URGENT_KINDS and finding.kind not in self._seen
        self._seen.add(finding.kind)
        if self._kinds is None or finding.kind in self._kinds:
            if is_urgent or (not self._held and self._may_send()):
                self._queue(finding)
            else:
                self._held.append(finding)

    def flush(self) -> None:
        """If a target fails, the others still get theirs, and it is tried again."""
        while self._unexplained:
            self._alerted_key = self._unexplained[0].key or ""
            self._take(self._unexplained.pop())
        if self._held and self._may_send():
            self._release_held()
        errors = [error for target in self._targets if (error := target.send_waiting())]
        if errors:
            raise ConnectionError(f"An alert wasn't delivered: {errors[0]}")

    def has_backlog(self) -> bool:
        """Whether alerts are held back."""
        return bool(self._held)

    def close(self) -> None:
        """Send what was held back."""
        if self._held:
            self._release_held()
            self.flush()

    def unsaved(self) -> int:
        """The alerts that a target never took."""
        return max(target.given_up + len(target.waiting) for target in self._targets)

    def _may_send(self) -> bool:
        allowance, since = self._allowance
        now = time.monotonic()
        allowance = min(_BURST, allowance + (now - since) / _SECONDS_PER_ALERT)
        self._allowance = (allowance - (allowance >= 1), now)
        return allowance >= 1

    def _release_held(self) -> None:
        first, *others = self._held
        self._held = []
        lines = [f"{finding.kind}: {finding.message}" for finding in others[:_MOST_SUMMED_UP]]
        summary = [f"And {len(others)} more:", *lines] if others else []
        self._queue(first._replace(message="\n".join([first.message, *summary])))

    def _queue(self, finding: Finding) -> None:
        for target in self._targets:
            target.waiting.append(finding)

    def _sender(self, target: Any, number: int) -> Callable[[Finding], object]:
        if not isinstance(target, str):
            return target  # type: ignore[no-any-return]
        apprise = import_extra("apprise", "alerts")
        service = apprise.Apprise()
        if not service.add(target):
            raise ValueError(f"Target {number} of the AlertTracker is no URL that Apprise knows, such as slack://...")

        def send(finding: Finding) -> None:
            title = f"{self.run_name}: {finding.kind}" if self.run_name else finding.kind
            level = "failure" if finding.kind in URGENT_KINDS else "warning"
            if not service.notify(finding.message, title, level, body_format="text"):
                raise ConnectionError(f"the service of target {number} can't be reached, or refused it")

        return send


class _Target:
    def __init__(self, send: Callable[[Finding], object]) -> None:
        self.waiting: deque[Finding] = deque(maxlen=_MOST_WAITING)
        self.given_up = 0
        self._send = send

    def send_waiting(self) -> str | None:
        """Gives what went wrong, if anything. After an outage it catches up, and any other fault costs that alert."""
        fault = None
        while self.waiting:
            try:
                self._send(self.waiting[0])
            except OSError as error:
                return describe(error)
            except Exception as error:
                fault = describe(error)
                self.given_up += 1
            self.waiting.popleft()
        return fault


def _first_nonfinite(record: Record) -> list[Finding]:
    """For values that no monitor watches, such as those of `logger.log`."""
    for key, value in record.scalars.items():
        if not math.isfinite(value) and not (is_diagnostic(key) or may_be_undefined(key) or "norm" in key):
            return [Finding("nonfinite", f"{key!r} became NaN or infinite at step {record.step}.", record.step, key)]
    return []
