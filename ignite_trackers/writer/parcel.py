"""The background's half of making a record: waiting for the device and encoding the media."""

import dataclasses
from collections.abc import Callable

from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.media import Media
from ignite_trackers.core.record import Record


class Parcel:
    """A record on its way. It holds its media apart, so that a failed tracker's queue can let go of them alone.

    Args:
        head: the record without its media.
        finish: fills in the numbers that `head` still lacks. Any thread may call it, any number of times.
    """

    __slots__ = ("_errors", "_finish", "_head_bytes", "head", "media", "nbytes")

    def __init__(
        self,
        head: Record,
        media: dict[str, Media],
        head_bytes: int,
        errors: ErrorReporter,
        finish: Callable[[], object] | None = None,
    ) -> None:
        self.head, self.media = head, media
        self._head_bytes, self._errors, self._finish = head_bytes, errors, finish
        self.nbytes = head_bytes + sum(value.nbytes for value in media.values()) if media else head_bytes

    def without_media(self) -> "Parcel | None":
        """None if nothing else is in it."""
        if not (self.head.scalars or self._finish or self.head.config or self.head.notes):
            return None
        return Parcel(self.head, {}, self._head_bytes, self._errors, self._finish)

    @property
    def record(self) -> Record:
        """The finished record. The work is done once, by whichever thread asks first."""
        if self._finish:
            self._finish()
        if not self.media:
            return self.head
        media = {key: value for key, value in self.media.items() if self._prepare(key, value)}
        return dataclasses.replace(self.head, media=media)

    def _prepare(self, key: str, media: Media) -> bool:
        try:
            media.prepare()
        except Exception as error:
            self._errors.report_value(key, describe(error))
            return False
        if flaw := media.flaw():
            self._errors.report(("flaw", key), f"The {media.kind} {key!r} is incomplete: {flaw}")
        return True
