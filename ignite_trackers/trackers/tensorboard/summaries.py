"""Values as the fields of TensorBoard's `Summary.Value`.

They are plain dicts because torch and tensorboardX each reject the other's protobuf classes, and both take dicts.
"""

import re
from collections.abc import Iterator
from typing import Any

from ignite_trackers.values.histogram import Bins, Histogram
from ignite_trackers.values.image import Encoded, Picture
from ignite_trackers.values.media import Media, Text
from ignite_trackers.values.record import Record

Value = dict[str, Any]

# What Markdown or HTML would act on anywhere, and what starts a list, a rule or a heading at the start of a line.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|#~]|^[-+=]|(?<=\d)\.(?=\s)|^ | (?= )|\t", re.MULTILINE)


def literal(text: str) -> str:
    """Markdown that shows as `text`, also inside a table cell."""
    escaped = _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)
    return re.sub(r"\r\n?|\n", "<br>", escaped)


def record_values(record: Record) -> list[Value]:
    values: list[Value] = [{"tag": key, "simple_value": number} for key, number in record.scalars.items()]
    for key, media in record.media.items():
        values.extend(media_values(key, media))
    return values


def media_values(key: str, media: Media) -> Iterator[Value]:
    if isinstance(media, Picture):
        yield _image(key, media.png)
    elif isinstance(media, Text):
        yield text_value(key, media.text if media.markdown else literal(media.text))
    elif isinstance(media, Histogram):
        yield _histogram(key, media.bins)
    if media.caption:
        # A tag's description is fixed by its first event, so a caption that changes needs a tag of its own.
        yield text_value(f"{key}/caption", literal(media.caption))


def text_value(key: str, markdown: str) -> Value:
    return _string_tensor(key, "text", [markdown.encode()], shape=(1,))


def _string_tensor(key: str, plugin: str, strings: list[bytes], shape: tuple[int, ...]) -> Value:
    tensor = {"dtype": "DT_STRING", "string_val": strings, "tensor_shape": {"dim": [{"size": size} for size in shape]}}
    return {"tag": key, "metadata": {"plugin_data": {"plugin_name": plugin}}, "tensor": tensor}


def _image(key: str, picture: Encoded) -> Value:
    return {
        "tag": key,
        "image": {"encoded_image_string": picture.data, "height": picture.height, "width": picture.width},
    }


def _histogram(key: str, bins: Bins) -> Value:
    fields = {"min": bins.min, "max": bins.max, "num": sum(bins.counts), "sum": bins.sum}
    buckets = {"bucket_limit": bins.edges[1:] or [0.0], "bucket": bins.counts or [0]}
    return {"tag": key, "histo": {**fields, **buckets, "sum_squares": bins.sum_squares}}
