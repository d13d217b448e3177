"""Values as the fields of TensorBoard's `Summary.Value`.

They are plain dicts because torch and tensorboardX each reject the other's protobuf classes, and both take dicts.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ignite_trackers.core.config import config_rows
from ignite_trackers.core.errors import ErrorReporter, describe
from ignite_trackers.core.record import Record
from ignite_trackers.media.encoding import EncodedImage
from ignite_trackers.media.tabular import MediaCell, cell_text
from ignite_trackers.storage.media_files import store_media
from ignite_trackers.storage.run_format import OUTPUT_TAG

Value = dict[str, Any]

_MOST_ROWS = 1000  # The server renders Markdown slowly.

# What Markdown or HTML would act on anywhere, and what starts a list, a rule or a heading at the start of a line.
_MARKUP = re.compile(r"[\\`*_\[\]<>&|#~]|^[-+=]|(?<=\d)\.(?=\s)|^ | (?= )|\t", re.MULTILINE)


def literal(text: str) -> str:
    """Markdown that shows as `text`, also inside a table cell."""
    escaped = _MARKUP.sub(lambda match: f"&#{ord(match[0])};", text)
    return re.sub(r"\r\n?|\n", "<br>", escaped)


def record_values(record: Record, folder: Path, errors: ErrorReporter) -> list[Value]:
    """Media that TensorBoard has no form for are stored as files in `folder`."""
    values: list[Value] = [{"tag": key, "simple_value": number} for key, number in record.scalars.items()]
    for key, media in record.media.items():
        if media.kind in _FORMS:
            try:
                values += _FORMS[media.kind](key, media)
            except Exception as error:  # Such as from making a GIF of an MP4, which only TensorBoard needs.
                errors.report(("TensorBoard", key), f"TensorBoard can't show {key!r}: {describe(error)}", error)
        elif media.suffix is None:
            values.append(_table(key, media.metadata()))
        else:
            store_media(folder, key, record.step, media)
        if media.caption:
            # A tag's description is fixed by its first event, so a caption that changes needs a tag of its own.
            values.append(_text(f"{key}/caption", literal(media.caption)))
    if record.config is not None:
        values += _config(record.config)
    notes = record.notes or {}
    if "environment" in notes:
        values.append(_table("environment", dict(config_rows(notes["environment"]))))
    if "findings" in notes:
        values.append(_text("findings", "\n\n".join(literal(finding["message"]) for finding in notes["findings"])))
    if "output" in notes:
        # Indented, it is a block of code whatever it holds.
        values.append(_text(OUTPUT_TAG, re.sub(r"(?m)^", "    ", notes["output"])))
    return values


def _text(key: str, markdown: str) -> Value:
    return _string_tensor(key, "text", [markdown.encode()], shape=())


def _string_tensor(key: str, plugin: str, strings: list[bytes], shape: tuple[int, ...], content: bytes = b"") -> Value:
    tensor = {"dtype": "DT_STRING", "string_val": strings, "tensor_shape": _shape(shape)}
    return {"tag": key, "metadata": {"plugin_data": {"plugin_name": plugin, "content": content}}, "tensor": tensor}


def _image(key: str, picture: EncodedImage) -> Value:
    return {
        "tag": key,
        "image": {"encoded_image_string": picture.data, "height": picture.height, "width": picture.width},
    }


def _histogram(key: str, histogram: Any) -> Value:
    """TensorBoard stores upper edges, and takes the lowest value for the first edge. An empty bin holds another."""
    bins = histogram.bins
    fields = {"min": bins.min, "max": bins.max, "num": sum(bins.counts), "sum": bins.sum}
    buckets = {"bucket_limit": bins.edges[1:] or [0.0], "bucket": bins.counts or [0]}
    if bins.counts and histogram.metadata().get("given_edges"):
        buckets = {"bucket_limit": bins.edges, "bucket": [0, *bins.counts]}
    return {"tag": key, "histo": {**fields, **buckets, "sum_squares": bins.sum_squares}}


def _audio(key: str, wav: bytes) -> Value:
    """The tensor form, which both servers send as audio/wav. The older field loses that type."""
    from tensorboard.plugins.audio.plugin_data_pb2 import AudioPluginData

    content = AudioPluginData(encoding=AudioPluginData.WAV).SerializeToString()
    return _string_tensor(key, "audio", [wav, b""], shape=(1, 2), content=content)


def _mesh(key: str, cloud: Any) -> Iterator[Value]:
    from tensorboard.plugins.mesh import metadata
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

    parts = {MeshPluginData.VERTEX: cloud.points[..., :3], MeshPluginData.COLOR: cloud.points[..., 3:]}
    parts = {part: numbers for part, numbers in parts.items() if numbers.size}
    # The default size of a point suits only one scale of cloud.
    extent = float(np.ptp(cloud.points[..., :3], axis=1).max()) or 1.0
    colour = {} if len(parts) > 1 else {"color": 0x1F77B4}
    config = json.dumps({"material": {"cls": "PointsMaterial", "size": extent / 60, **colour}})
    for part, numbers in parts.items():
        components = metadata.get_components_bitmask(parts)
        shape = numbers.shape
        about = metadata.create_summary_metadata(key, key, part, components, shape, json_config=config)
        tensor = {"dtype": "DT_FLOAT", "tensor_content": numbers.astype("<f4").tobytes(), "tensor_shape": _shape(shape)}
        yield {"tag": metadata.get_instance_name(key, part), "metadata": _as_dict(about), "tensor": tensor}


def _table(tag: str, rows: dict[str, Any]) -> Value:
    lines = [f"| {literal(key)} | {literal(str(value))} |" for key, value in rows.items()]
    return _text(tag, "\n".join(["| setting | value |", "|---|---|", *lines]))


def _markdown_table(key: str, media: Any) -> Iterator[Value]:
    """Its pictures and sounds can't be inside, so each gets a tag of its own, which its cell names."""
    columns, rows = media.table
    lines = ["| " + " | ".join(map(literal, columns)) + " |", "|---" * len(columns) + "|"]
    for index, row in enumerate(rows[:_MOST_ROWS]):
        texts = list(map(cell_text, row))
        for place, cell in enumerate(row):
            if isinstance(cell, MediaCell):
                tag = texts[place] = f"{key}/{index}/{columns[place]}"
                yield _audio(tag, cell.data) if cell.kind == "audio" else _image(tag, EncodedImage.of_png(cell.data))
        lines.append("| " + " | ".join(map(literal, texts)) + " |")
    if len(rows) > _MOST_ROWS:
        lines.append(f"\nThese are the first {_MOST_ROWS:,} of {len(rows):,} rows.")
    yield _text(key, "\n".join(lines))


def _config(config: dict[str, Any]) -> Iterator[Value]:
    from tensorboard.plugins.hparams import summary_v2

    rows = dict(config_rows(config))
    yield _table("config", rows)
    # Hparams are float64, which would round a 64-bit seed.
    hparams = {key: value if _fits_hparams(value) else str(value) for key, value in rows.items()}
    # No "experiment" summary: one in any run would replace the columns of the whole log folder.
    yield from _as_dicts(summary_v2.hparams_pb(hparams).SerializeToString())


def _fits_hparams(value: object) -> bool:
    return isinstance(value, (str, float)) or (isinstance(value, int) and abs(value) <= 2**53)


def _shape(shape: tuple[int, ...]) -> Value:
    return {"dim": [{"size": size} for size in shape]}


def _as_dicts(summary: bytes) -> Iterator[Value]:
    from tensorboard.compat.proto import summary_pb2

    return map(_as_dict, summary_pb2.Summary.FromString(summary).value)


def _as_dict(message: Any) -> Any:
    if hasattr(message, "ListFields"):
        return {field.name: _as_dict(value) for field, value in message.ListFields()}
    return message if isinstance(message, (str, bytes, int, float)) else [_as_dict(item) for item in message]


_FORMS: dict[str, Callable[[str, Any], Iterable[Value]]] = {
    "image": lambda key, image: [_image(key, image.png)],
    "video": lambda key, video: [_image(key, video.gif)],
    "text": lambda key, text: [_text(key, text.text if text.markdown else literal(text.text))],
    "histogram": lambda key, histogram: [_histogram(key, histogram)],
    "audio": lambda key, audio: [_audio(key, audio.wav)],
    "point cloud": _mesh,
    "table": _markdown_table,
    "curve": lambda key, curve: [_image(key, curve.curve.draw())],
    "tensorboard summary": lambda key, summary: _as_dicts(summary.data),
    "graph": lambda key, graph: [],  # It is an event of its own.
}
