"""The page's HTML, with its style and its script inside."""

import html
import importlib.resources
import importlib.util
import json
import secrets
import string
from pathlib import Path
from typing import Any

from ignite_trackers.core.formatting import storable
from ignite_trackers.report.page.media import data_url

_BOKEH_FILES = ("bokeh.min.js", "bokeh-api.min.js")


def document(data: dict[str, Any], library_url: str | None = None) -> str:
    """`data` is what the script starts from. Without a `library_url`, the chart library is inside too."""
    files = importlib.resources.files(__package__) / "web"
    # With an import map, the browser takes the modules as they are written, and no bundler is needed.
    modules = {
        f"page/{file.name}": data_url("text/javascript", file.read_bytes())
        for file in files.iterdir()
        if file.name.endswith(".js")
    }
    nonce = secrets.token_hex(12)
    if library_url is None:
        library = f'<script nonce="{nonce}" id="library">{chart_library()}</script>'
    else:
        library = f'<script nonce="{nonce}" id="library" async src="{html.escape(library_url)}"></script>'
    return string.Template((files / "page.html").read_text(encoding="utf-8")).substitute(
        nonce=nonce,
        own="" if library_url is None else "'self'",
        style=(files / "page.css").read_text(encoding="utf-8"),
        modules=json.dumps({"imports": modules}),
        # Inside a script element, only `<` could end a user's text early.
        data=as_json(data).replace("<", "\\u003c"),
        library=library,
    )


def as_json(data: Any) -> str:
    # Python and JavaScript spell a lone surrogate alike.
    return storable(json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")))


def chart_library() -> str:
    """BokehJS, from the files of Bokeh's package, which takes longer to import than the page to load."""
    spec = importlib.util.find_spec("bokeh")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("The page needs bokeh, which is installed with ignite-trackers.", name="bokeh")
    folder = Path(spec.origin).parent / "server" / "static" / "js"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in _BOKEH_FILES)
