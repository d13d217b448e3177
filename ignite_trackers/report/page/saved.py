"""The page as one file that needs no network. It holds the answers that the server would give."""

import html
import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ignite_trackers.core.directions import split_key
from ignite_trackers.core.errors import as_shown
from ignite_trackers.report.page.curves import curve_table
from ignite_trackers.report.page.document import as_json, document
from ignite_trackers.report.page.media import DOWNLOAD, Entry, data_url, media_item, media_steps
from ignite_trackers.report.page.overview import Options, describe_run, describe_sweep, run_details
from ignite_trackers.runs.data import RunData

# A browser can't hold a text of 512 MB, and is slow long before that.
MOST_BYTES = 200 * 10**6
_POINTS_IN_ALL = 200_000
_MOST_POINTS = 3000
_FEWEST_POINTS = 60
_MEDIA_BYTES_IN_ALL = 8 * 2**20
_LARGEST_FILE = 8 * 2**20
_PICTURES = ("image/png", "image/jpeg")
_LONGEST_SIDE = 720
_MOST_ROWS = 200
_LONGEST_TEXT = 20_000
_ALL = "--full keeps all, and so does `ignite-trackers show`."


class _Room:
    """Counts what goes into the page, and refuses as soon as it is too much."""

    def __init__(self, full: bool) -> None:
        self._full = full
        self._left = MOST_BYTES

    def take(self, part: Any) -> Any:
        self._left -= len(as_json(part))
        if self._left < 0:
            raise ValueError(
                f"The page would be larger than {MOST_BYTES // 10**6} MB, which browsers don't open well. "
                f"{'Leave out --full, name' if self._full else 'Name'} fewer runs, or choose keys with --key. "
                "`ignite-trackers show` has no such limit."
            )
        return part


def render(
    runs: Sequence[RunData], skipped: Sequence[str] = (), full: bool = False, options: Options | None = None
) -> str:
    """With `full`, nothing is thinned."""
    options = options or Options()
    notices = [as_shown(f"A folder was skipped. {why}") for why in skipped]
    if options.keys:
        notices.append(f"Only keys that match {', '.join(options.keys)} have charts or media here.")
    room = _Room(full)
    return document(
        {
            "view": options.view,
            "saved": {
                "time": time.time(),
                "sweep": describe_sweep(runs, options),
                "runs": {run.location: room.take(describe_run(run, options)) for run in runs},
                "details": {run.location: room.take(run_details(run)) for run in runs},
                "curves": _curves(runs, full, options, room, notices),
                "media": _media(runs, full, options, room, notices),
                "notices": notices,
            },
        }
    )


def notebook_html(runs: Sequence[RunData], skipped: Sequence[str] = ()) -> str:
    """In a frame, so that the page and the notebook can't disturb each other."""
    try:
        page = html.escape(render(runs, skipped))
    except ValueError as error:
        return f"<pre>{html.escape(str(error))}</pre>"
    style = "width: 100%; height: 800px; border: 0"
    return f'<iframe sandbox="allow-scripts allow-downloads" style="{style}" srcdoc="{page}"></iframe>'


def _curves(runs: Sequence[RunData], full: bool, options: Options, room: _Room, notices: list[str]) -> dict[str, Any]:
    """By run and key. A loss's range is in the loss's own table."""
    keys = {run: [key for key in options.chosen(run.keys()) if split_key(key).section != "range"] for run in runs}
    lengths = [len(run.curve(key)[0]) for run in runs for key in keys[run]]
    most = None if full else _points_for_each(lengths)
    if thinned := sum(most is not None and length > most for length in lengths):
        notices.append(f"{thinned:,} curve(s) are thinned to {most:,} points at most, with levels and spikes. {_ALL}")
    return {run.location: {key: room.take(curve_table(run, key, most).packed()) for key in keys[run]} for run in runs}


def _points_for_each(lengths: list[int]) -> int:
    """What the short curves leave goes to the long ones."""
    most = _MOST_POINTS
    while most > _FEWEST_POINTS and sum(min(length, most) for length in lengths) > _POINTS_IN_ALL:
        most = max(most * 3 // 4, _FEWEST_POINTS)
    return most


def _media(runs: Sequence[RunData], full: bool, options: Options, room: _Room, notices: list[str]) -> dict[str, Any]:
    """By run and key. Each run has a key's last value, and all have the same earlier steps, as many as fit."""
    by_key: dict[str, dict[RunData, list[tuple[int, Entry]]]] = {}
    for run in runs:
        media = run.media
        for key in options.chosen(media):
            by_key.setdefault(key, {})[run] = media[key]
    found: dict[str, Any] = {run.location: {} for run in runs}
    thinned = 0
    for key, by_run in by_key.items():
        last = {run: room.take(_item(run, *points[-1], full)) for run, points in by_run.items()}
        steps = sorted({step for points in by_run.values() for step, _ in points})
        fitting = len(steps) if full else _MEDIA_BYTES_IN_ALL // len(by_key) // len(as_json(list(last.values())))
        chosen = _spread(steps, fitting)
        thinned += len(steps) > max(len(chosen), 1)
        for run, points in by_run.items():
            items = [room.take(_item(run, step, entry, full)) for step, entry in points[:-1] if step in chosen]
            items.append(last[run])
            density = room.take(media_steps(points)["density"])
            found[run.location][key] = {"steps": [item["step"] for item in items], "density": density, "items": items}
    if thinned:
        notices.append(f"Of {thinned:,} media key(s), only some steps are here. {_ALL}")
    return found


def _spread(steps: list[int], count: int) -> set[int]:
    count = min(count, len(steps))
    return {steps[round(index * (len(steps) - 1) / (count - 1))] for index in range(count)} if count > 1 else set()


def _item(run: RunData, step: int, entry: Entry, full: bool) -> dict[str, Any]:
    if full:
        return media_item(run, step, entry, lambda path, media_type: data_url(media_type, path.read_bytes()))
    item = media_item(run, step, entry, _small_data_url)
    if "file" in item and (size := _too_large(run.file(entry["path"]), item["file"]["type"])):
        item["note"] = f"Scaled down from {size[0]:,} by {size[1]:,} pixels. {_ALL}"
    if len(item.get("text", "")) > _LONGEST_TEXT:
        item.update(text=item["text"][:_LONGEST_TEXT], note=f"The rest is left out. {_ALL}")
    if (count := len(item.get("rows", ()))) > _MOST_ROWS:
        item.update(rows=item["rows"][:_MOST_ROWS], note=f"These are the first {_MOST_ROWS} of {count:,} rows. {_ALL}")
    return item


def _too_large(path: Path, media_type: str) -> tuple[int, int] | None:
    """The size of a picture that has to be scaled down."""
    import PIL.Image

    if media_type not in _PICTURES:
        return None
    with PIL.Image.open(path, formats=["PNG", "JPEG"]) as picture:
        return picture.size if max(picture.size) > _LONGEST_SIDE else None


def _small_data_url(path: Path, media_type: str) -> str | None:
    import PIL.Image

    if _too_large(path, media_type):
        with PIL.Image.open(path, formats=["PNG", "JPEG"]) as picture:
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            picture.save(file := io.BytesIO(), "PNG")
        return data_url("image/png", file.getvalue())
    if media_type == DOWNLOAD or path.stat().st_size > _LARGEST_FILE:
        return None
    return data_url(media_type, path.read_bytes())
