"""The records that one tracker has yet to take, and which of them go first if it has failed and memory runs out."""

from collections import deque
from typing import Any

from ignite_trackers.writer.parcel import Parcel


class Slot:
    """A place in the queue. It holds a parcel, or a call that must keep its place among them, or nothing any more."""

    __slots__ = ("item", "trimmed")

    def __init__(self, item: Any) -> None:
        self.item = item
        self.trimmed = False


class Backlog:
    """Not thread-safe: its lane holds a lock around every use.

    Attributes:
        nbytes: the size of what it holds.
        missed: how many records were given up.
        trimmed: how many others were delivered without their media.
    """

    def __init__(self) -> None:
        self.slots: deque[Slot] = deque()
        self.nbytes = self.missed = self.trimmed = 0
        self.in_use: Slot | None = None
        self._with_media: deque[Slot] = deque()

    def append(self, item: Any) -> None:
        slot = Slot(item)
        self.slots.append(slot)
        if type(item) is Parcel:
            self.nbytes += item.nbytes
            if item.media:
                self._with_media.append(slot)

    def remove(self, slot: Slot, delivered: bool) -> None:
        self.slots.remove(slot)  # It is at or near the front.
        if type(slot.item) is Parcel:
            self.nbytes -= slot.item.nbytes
            self.missed += not delivered
            self.trimmed += delivered and slot.trimmed
            if slot.item.media:
                self._with_media.remove(slot)

    def shrink_to(self, limit: int) -> None:
        """Give up the oldest media first, and then the oldest numbers. A config and the record in use stay."""
        while self.nbytes > limit and (slot := next((s for s in self._with_media if s is not self.in_use), None)):
            if (rest := slot.item.without_media()) is None:
                self.remove(slot, delivered=False)
            else:
                self._with_media.remove(slot)
                self.nbytes -= slot.item.nbytes - rest.nbytes
                slot.item, slot.trimmed = rest, True
        held = self.in_use.item.nbytes if self.in_use and type(self.in_use.item) is Parcel else 0
        while self.nbytes - held > limit and (slot := next(filter(self._may_go, self.slots), None)):
            self.remove(slot, delivered=False)

    def _may_go(self, slot: Slot) -> bool:
        return slot is not self.in_use and type(slot.item) is Parcel and slot.item.head.config is None

    def give_up(self) -> None:
        self.missed += sum(type(slot.item) is Parcel for slot in self.slots)
        self.slots.clear()
        self._with_media.clear()
        self.nbytes = 0
