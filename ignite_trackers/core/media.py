"""What all values other than scalars have in common, and the simplest of them: text."""

from typing import ClassVar

MAX_TEXT_LENGTH = 10_000_000


def storable(text: str) -> str:
    """`text` with lone surrogates, as in undecodable file names, spelled out so that UTF-8 can hold it."""
    return text.encode("utf-8", "backslashreplace").decode()


class Media:
    """A value that is not a scalar. It copies its data when it is made, and is encoded later, once."""

    kind: ClassVar[str]

    def __init__(self, nbytes: int, caption: str | None = None) -> None:
        if caption is not None and not isinstance(caption, str):
            raise TypeError(f"caption must be a string, not {type(caption).__name__}")
        self.nbytes = nbytes
        self.caption = caption and storable(caption)

    def prepare(self) -> None:
        """Do the work that can fail, so that a bad value is left out of every destination alike."""

    def flaw(self) -> str | None:
        """What the user should know was left out of this value, if anything."""
        return None


class Text(Media):
    """A piece of text. It is shown as typed unless `markdown` is set.

    Example:
        >>> logger.log({"sample": Text("the <b> stays"), "notes": Text("**bold**", markdown=True)}, step=1)
    """

    kind = "text"

    def __init__(self, data: str, *, markdown: bool = False) -> None:
        if not isinstance(data, str):
            raise TypeError(f"Text takes a string, not {type(data).__name__}")
        if len(data) > MAX_TEXT_LENGTH:
            raise ValueError(f"the text has {len(data):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")
        super().__init__(len(data))
        self.text = storable(data)
        self.markdown = markdown
