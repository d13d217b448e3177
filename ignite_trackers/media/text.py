"""Text, which is stored in the record itself."""

from typing import Any

from ignite_trackers.core.formatting import storable
from ignite_trackers.core.media import Media

MAX_TEXT_LENGTH = 10_000_000


class Text(Media):
    """A piece of text. It is shown as typed unless `markdown` is set.

    Example:
        >>> logger.log({"sample": Text("the <b> stays"), "notes": Text("**bold**", markdown=True)}, step=1)
    """

    kind = "text"
    suffix = None

    def __init__(self, data: str, *, markdown: bool = False) -> None:
        if not isinstance(data, str):
            raise TypeError(f"Text takes a string, not {type(data).__name__}")
        if len(data) > MAX_TEXT_LENGTH:
            raise ValueError(f"the text has {len(data):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")
        super().__init__(len(data))
        self.text = storable(data)
        self.markdown = markdown

    def metadata(self) -> dict[str, Any]:
        return {"text": self.text, "markdown": self.markdown}
