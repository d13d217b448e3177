"""`SummaryWriter.file_writer`, through which libraries such as MONAI hand over summaries that they made themselves."""

import functools
import io
from typing import Any

from ignite_trackers.core.checks import as_step
from ignite_trackers.core.errors import ErrorReporter
from ignite_trackers.media.files import Graph, Summary
from ignite_trackers.media.image import Image
from ignite_trackers.media.video import Video
from ignite_trackers.writer.sink import Sink


def writers_step(step: Any, errors: ErrorReporter) -> int | None:
    """`SummaryWriter` takes any number for a step, and drops its fraction."""
    if step is None or type(step) is int:
        return step
    number = step.item() if hasattr(step, "item") else step
    if not isinstance(number, float):
        return as_step(number, "global_step")
    if not number.is_integer():
        errors.report("global_step", f"Steps are whole numbers, so {number} counts as {int(number)}. Pass an integer.")
    return int(number)


class FileWriterAdapter:
    """Numbers and pictures go to every tracker, and the rest of a summary to TensorBoard as it is."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def add_summary(self, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
        """It takes TensorBoard's class of summary and tensorboardX's, or the bytes or the fields of one."""
        step = writers_step(global_step, self._sink.errors)
        if self._sink.is_active():
            values = self._sink.errors.attempt("Reading a summary", _values_in, summary)
            self._sink.log(values or {}, step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        kind = event.WhichOneof("what")
        if kind == "summary":
            self.add_summary(event.summary, event.step if step is None else step, walltime)
        elif kind == "graph_def":
            self._log_graph(event.graph_def, walltime)
        else:
            message = f"A logger's file_writer takes summaries and graphs, so an event with a {kind} is left out."
            self._sink.errors.report(("event", kind), f"{message} To hide steps, pass TensorboardLogger a purge_step.")

    def add_graph(self, graph_profile: Any, walltime: float | None = None) -> None:
        self._log_graph(graph_profile[0].SerializeToString(), walltime)

    def add_onnx_graph(self, graph: Any, walltime: float | None = None) -> None:
        self._log_graph(graph.SerializeToString(), walltime)

    def _log_graph(self, graph: bytes, walltime: float | None) -> None:
        self._sink.log({"graph": Graph(graph)}, walltime=walltime, has_step=False)

    def get_logdir(self) -> str:
        return str(self._sink.log_dir)

    def flush(self) -> None:
        self._sink.flush()

    close = reopen = flush  # The trackers belong to the logger.


def _values_in(given: Any) -> dict[str, Any]:
    from tensorboard.compat.proto import summary_pb2

    if isinstance(given, dict):
        given = summary_pb2.Summary(**given)
    summary = summary_pb2.Summary.FromString(given if isinstance(given, bytes) else given.SerializeToString())
    values: dict[str, Any] = {}
    others = []
    for value in summary.value:
        if value.HasField("simple_value"):
            values[value.tag] = value.simple_value
        elif value.HasField("image"):
            values[value.tag] = functools.partial(_picture, value.image.encoded_image_string)
        else:
            others.append(value)
    if others:
        values[others[0].tag] = Summary(summary_pb2.Summary(value=others).SerializeToString())
    return values


def _picture(data: bytes) -> Image | Video:
    import PIL.Image

    return Video(data, format="gif") if data.startswith(b"GIF") else Image(PIL.Image.open(io.BytesIO(data)))
