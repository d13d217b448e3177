"""What one tracker has yet to take, and what goes first if it has failed and memory runs out.

Nothing here waits for a lock, because a signal handler may log while the code that it interrupted is logging too.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable

from ignite_trackers.writer.pending import PendingRecord

_numbers = itertools.count()


class QueueItem:
    """A record, or a call that has its place among the records. Whoever holds `claim` may change or remove it.

    Attributes:
        number: it rises with the order of logging.
        is_urgent: whether it passes records that aren't finished, as findings and the run's status do.
        is_start: whether it opens a run. No record passes that, in either direction.
    """

    __slots__ = ("call", "claim", "is_start", "is_urgent", "lost_media", "number", "pending", "was_refused")

    def __init__(
        self,
        pending: PendingRecord | None = None,
        call: Callable[[], object] | None = None,
        is_urgent: bool = False,
        is_start: bool = False,
    ) -> None:
        self.pending = pending
        self.call = call
        self.is_urgent = is_urgent
        self.is_start = is_start
        self.number = next(_numbers)
        self.claim = threading.Lock()
        self.lost_media = False
        self.was_refused = False


class RecordQueue:
    """Counts its size in `nbytes`, the records given up in `missed`, and those that lost only media in `trimmed`."""

    def __init__(self) -> None:
        self.items: deque[QueueItem] = deque()
        self.nbytes = 0
        self.missed = 0
        self.trimmed = 0
        self._with_media: deque[QueueItem] = deque()

    def append(self, item: QueueItem) -> None:
        if item.pending is not None:
            self.nbytes += item.pending.nbytes
            if item.pending.media:
                with contextlib.suppress(IndexError):
                    while self._with_media[0].pending is None:  # Delivered by now.
                        self._with_media.popleft()
                self._with_media.append(item)
        self.items.append(item)

    def due(self, is_closing: bool) -> list[QueueItem]:
        """Those to deliver now. An unfinished record holds up those behind it, unless it waits for late ranks."""
        due = []
        passed = set()  # The pipelines whose records are passed. Each one's stay in order.
        is_held_up = False
        for item in list(self.items):
            pending = item.pending
            if pending is not None and pending.pipeline and (pending.pipeline in passed or not pending.is_finished()):
                passed.add(pending.pipeline)
                is_held_up |= not (pending.pipeline.is_late or is_closing)
            elif item.is_start and passed and not is_closing:
                break
            elif item.is_urgent or not is_held_up:
                due.append(item)
        return due

    def remove(self, item: QueueItem, delivered: bool) -> None:
        self.items.remove(item)  # It is at or near the front.
        if item.pending is not None:
            self.nbytes -= item.pending.nbytes
            self.missed += not delivered
            self.trimmed += delivered and item.lost_media
            item.pending = None

    def shrink_to(self, limit: int) -> None:
        """Give up the oldest media first, and then the oldest numbers. A config and the record in use stay."""
        with contextlib.suppress(IndexError):  # Nothing is left that may go.
            while self.nbytes > limit:
                self._drop_media(self._with_media.popleft())
        index = 0
        with contextlib.suppress(IndexError):
            while self.nbytes > limit:
                item = self.items[index]
                pending = item.pending
                if pending is not None and pending.record.config is None and item.claim.acquire(blocking=False):
                    self.remove(item, delivered=False)
                else:
                    index += 1
                    limit += 0 if pending is None else pending.nbytes

    def _drop_media(self, item: QueueItem) -> None:
        pending = item.pending
        if pending is None or not item.claim.acquire(blocking=False):
            return
        smaller = pending.without_media()
        if not smaller:
            self.remove(item, delivered=False)
            return
        self.nbytes -= pending.nbytes - smaller.nbytes
        item.pending = smaller
        item.lost_media = True
        item.claim.release()

    def give_up(self) -> int:
        """Let go of the waiting records, and give the number of all that were missed."""
        for item in list(self.items):
            self.missed += item.pending is not None
            item.pending = None
        return self.missed
