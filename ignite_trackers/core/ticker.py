"""One thread for all that has to happen by the clock, even while training is stuck."""

import os
import threading
import weakref
from collections.abc import Callable

from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.core.threads import Wakeup, Worker

SECONDS_PER_TICK = 0.25


class _Ticker:
    def __init__(self) -> None:
        self.methods: dict[weakref.WeakMethod[Callable[[], object]], ErrorReporter] = {}
        self.worker = Worker("ticker")
        self.wakeup = Wakeup()

    def run(self) -> None:
        while self.methods:
            if not self.wakeup.wait(SECONDS_PER_TICK):
                for reference, errors in list(self.methods.items()):
                    self._call(reference, errors)

    def _call(self, reference: "weakref.WeakMethod[Callable[[], object]]", errors: ErrorReporter) -> None:
        if (method := reference()) is None:
            self.methods.pop(reference, None)
        elif reference in self.methods:
            errors.attempt(type(method.__self__).__name__, method)  # type: ignore[attr-defined]


_tickers: dict[int, _Ticker] = {}  # By process, since a forked one has no thread.


def start(method: Callable[[], object], errors: ErrorReporter) -> None:
    """Call a bound method at each tick, until `stop` or until its object is gone. It must not block."""
    if not threading.main_thread().is_alive():  # At the interpreter's exit, a new thread may not start.
        return
    ticker = _tickers.setdefault(os.getpid(), _Ticker())
    ticker.methods[weakref.WeakMethod(method)] = errors
    if len(ticker.worker.jobs) < 2:  # The first may be just about to end.
        ticker.worker.submit(ticker.run)


def stop(method: Callable[[], object]) -> None:
    ticker = _tickers.get(os.getpid())
    if ticker and ticker.methods.pop(weakref.WeakMethod(method), None) and not ticker.methods:
        ticker.wakeup.set()
        ticker.worker.finish(SECONDS_PER_TICK)
