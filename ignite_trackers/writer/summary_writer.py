"""`SummaryWriter`'s calls, for code that was written against it, sent to every tracker that can show them."""

import functools
import numbers
import time
from collections.abc import Callable
from typing import Any

from ignite_trackers.core.errors import describe
from ignite_trackers.media.audio import Audio
from ignite_trackers.media.histogram import DEFAULT_BINS, MAX_BINS, EdgedHistogram, Histogram
from ignite_trackers.media.image import Figure, Image
from ignite_trackers.media.point_cloud import PointCloud
from ignite_trackers.media.text import Text
from ignite_trackers.media.video import Video
from ignite_trackers.writer.file_writer import FileWriterAdapter, writers_step
from ignite_trackers.writer.sink import Sink


class SummaryWriterAdapter:
    """A logger's `writer`. Media are made inside functions, so that a bad one only warns and other ranks do no work."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_hparams = False
        self.file_writer = FileWriterAdapter(sink)

    def _log(self, tag: str, value: Any, step: Any, walltime: float | None) -> None:
        self._sink.log({tag: value}, writers_step(step, self._sink.errors), walltime)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, walltime: float | None = None, *_: Any, **__: Any
    ) -> None:
        self._log(tag, scalar_value, global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._log(main_tag, tag_scalar_dict, global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = None,
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        most = min(max_bins or MAX_BINS, MAX_BINS)
        if bins is None or isinstance(bins, str):
            bins = DEFAULT_BINS
        if isinstance(bins, numbers.Integral):
            self._log(tag, lambda: Histogram(values, min(int(bins), most)), global_step, walltime)
        else:
            self._log(tag, lambda: EdgedHistogram(values, bins, most), global_step, walltime)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str | None = None
    ) -> None:
        self._log(tag, lambda: Image(img_tensor, layout=dataformats), global_step, walltime)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str | None = None
    ) -> None:
        # For a list, tensorboardX takes the layout of one picture.
        if isinstance(img_tensor, list) and dataformats and "N" not in dataformats.upper():
            dataformats = f"N{dataformats}"
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: Any = None, close: bool = True, walltime: float | None = None
    ) -> None:
        def draw() -> Any:
            if isinstance(figure, list):
                return [Figure(each, close=close) for each in figure]
            return Figure(figure, close=close)

        self._log(tag, draw, global_step, walltime)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str | None = None,
    ) -> None:
        self._log(tag, lambda: Video(vid_tensor, fps, layout=dataformats), global_step, walltime)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, walltime: Any = None
    ) -> None:
        self._log(tag, lambda: Audio(snd_tensor, sample_rate), global_step, walltime)

    def add_text(self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None) -> None:
        self._log(tag, lambda: Text(text_string, markdown=True), global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        if faces is None and config_dict is None:
            self._log(tag, lambda: PointCloud(vertices, colors), global_step, walltime)
        else:
            self._through_torch("add_mesh", tag, vertices, colors, faces, config_dict, global_step, walltime)

    def add_graph(self, model: Any, input_to_model: Any = None, *_: Any, **__: Any) -> None:
        self._sink.log_graph(model, input_to_model)

    def add_hparams(
        self,
        hparam_dict: Any,
        metric_dict: Any,
        hparam_domain_discrete: Any = None,
        run_name: Any = None,
        global_step: Any = None,
        *,
        name: str | None = None,
    ) -> None:
        """TensorBoard's table has one row for each run, so all but the first call, and any with a name, get a sub-run.

        tensorboardX says `name` for `run_name`, and has it in the third place and the step in the fourth.
        """
        if isinstance(hparam_domain_discrete, str):
            name = hparam_domain_discrete
            global_step = global_step if run_name is None else run_name
            run_name = None
        sink = self._sink
        step = writers_step(global_step, sink.errors)
        run_name = run_name or name
        if run_name in (".", "./", self.get_logdir()) or not (run_name or self._has_hparams):
            self._has_hparams = True
            sink.log_config(hparam_dict)
            sink.log(metric_dict, step)
        else:
            sink.log_trial(str(run_name or time.time()), hparam_dict, metric_dict, step)

    def add_summary(self, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
        self.file_writer.add_summary(summary, global_step, walltime)

    def get_logdir(self) -> str:
        return self.file_writer.get_logdir()

    log_dir = logdir = property(get_logdir)

    def _get_file_writer(self) -> FileWriterAdapter:
        return self.file_writer

    @property
    def all_writers(self) -> dict[str, FileWriterAdapter]:
        return {self.get_logdir(): self.file_writer}

    def flush(self) -> None:
        self._sink.flush()

    close = flush  # The trackers belong to the logger.

    def __enter__(self) -> "SummaryWriterAdapter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return SummaryWriterAdapter, (self._sink,)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("add_"):
            from torch.utils.tensorboard import SummaryWriter

            if hasattr(SummaryWriter, name):
                return functools.partial(self._through_torch, name)
        raise AttributeError(f"A logger's writer has no attribute {name!r}")

    def _through_torch(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Precision-recall curves, embeddings and the like, which only TensorBoard shows."""
        if not self._sink.is_active():
            return
        try:
            getattr(self._torch_writer, method)(*args, **kwargs)
        except Exception as error:
            tag = args[0] if args and isinstance(args[0], str) else ""
            self._sink.errors.report_value(f"{method}({tag})", describe(error))

    @functools.cached_property
    def _torch_writer(self) -> Any:
        """torch's writer over us in place of a file. Its `_get_file_writer` is the one place where summaries leave."""
        from torch.utils.tensorboard import SummaryWriter

        writer_class = type("Diverted", (SummaryWriter,), {"_get_file_writer": lambda _: self.file_writer})
        return writer_class(self.get_logdir())
