"""Every kind of value in every destination, read back through that destination's real reader; directly and replayed."""

import base64
import enum
import html
import io
import json
import math
import re
import sys
import wave
from pathlib import Path

import av
import mlflow
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
from omegaconf import OmegaConf

from ignite_trackers import (
    Histogram,
    Image,
    MLflowTracker,
    TrackerLogger,
    read_run,
)
from ignite_trackers.cli import main
from ignite_trackers.storage.disk import safe_name
from ignite_trackers.trackers.clearml import _title_and_series
from ignite_trackers.trackers.mlflow.names import _valid
from tests.support.clearml_tasks import OfflineTask, go_offline, start_task
from tests.support.engines import our_warnings
from tests.support.events import EventFiles, decode
from tests.support.processes import in_process
from tests.support.tensorboard_server import dashboard
from tests.support.values import CELL, FRAMES, PIXELS, POINTS, SCALARS, SOUND, TEXT, Molecule, every_kind, overlaid
from tests.support.waiting import eventually
from tests.support.wandb_runs import offline_runs

STRINGS = {"pipe": "a|b", "dunder": "__init__", "tag": "<b>", "link": "![x](y)"}
PLAIN = {"sizes": [1, 2], "path": "a/b", "none": None, "mode": "FAST", "lr": 0.1, "copy": 0.1, **STRINGS}


class Tensorboard:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def own_file(self, key):
        (path,) = self.folder.glob(f"media/{key}*")
        return path.read_bytes()

    def _ask(self, path, key):
        return eventually(lambda: self.server.ask(path, tag=key, run="run"))

    def image_steps(self, key):
        return [image["step"] for image in self._ask("images/images", key)]

    def scalars(self, key):
        return eventually(lambda: self.server.scalars(key, "run"))

    def image(self, key):
        return self.server.fetch(f"plugin/images/individualImage?{self._ask('images/images', key)[0]['query']}")[0]

    video = image

    def caption(self, key):
        return self.text(f"{key}/caption")

    def audio(self, key):
        data, kind = self.server.fetch(f"plugin/audio/individualAudio?{self._ask('audio/audio', key)[0]['query']}")
        assert kind == "audio/wav"
        return data

    def text(self, key):
        page = self._ask("text/text", key)[0]["text"]
        return html.unescape(re.sub(r"<br ?/?>", "\n", page.removeprefix("<p>").removesuffix("</p>")))

    def counts(self, key):
        return [count for _, _, count in self._ask("histograms/histograms", key)[0][2]]

    def points(self, key):
        parts = []
        for part in self._ask("mesh/meshes", key):
            kind = {1: "VERTEX", 3: "COLOR"}[part["content_type"]]
            path = f"plugin/mesh/data?tag={key}&run=run&step=7&content_type={kind}"
            data = b"".join(self.server.fetch(f"{path}&sample={n}")[0] for n in range(part["data_shape"][0]))
            parts.append(np.frombuffer(data, np.float32 if kind == "VERTEX" else np.uint8).reshape(part["data_shape"]))
        return np.concatenate(sorted(parts, key=lambda part: part.dtype == np.uint8), -1)

    def table(self, key):
        cells = list(map(html.unescape, re.findall(r"<td>(.*?)</td>", self._ask("text/text", key)[0]["text"])))
        return cells[0], float(cells[1]), self.image(cells[2])

    def curve(self, key):
        assert self.image(key) == every_kind()[key].curve.draw().data
        return every_kind()[key].curve.y

    def check_config(self):
        cells = list(map(html.unescape, re.findall(r"<td>(.*?)</td>", self._ask("text/text", "config")[0]["text"])))
        assert dict(zip(cells[::2], cells[1::2], strict=True)) == {key: str(value) for key, value in PLAIN.items()}
        request = json.dumps({"allowedStatuses": ["STATUS_UNKNOWN"], "includeMetrics": True, "sliceSize": 9})
        (group,) = self.server.ask("hparams/session_groups", request=request)["sessionGroups"]
        assert group["hparams"].items() >= {"lr": 0.1, "sizes": "[1, 2]", **STRINGS}.items()
        assert "acc@1(%)" in [metric["name"]["tag"] for metric in group["metricValues"]]


class Wandb:
    def __init__(self, run):
        self.run, self.scalars, self.text = run, run.curve, run.last
        self.image = self.video = self.audio = run.file

    def own_file(self, key):
        (path,) = self.run.files.glob(f"media/{key}*")
        return path.read_bytes()

    def image_steps(self, key):
        return [row[self.run.axes[key]] for row in self.run.rows if f"{key}.path" in row]

    def caption(self, key):
        return self.run.last(f"{key}.caption")

    def counts(self, key):
        return self.run.last(f"{key}.values")

    def points(self, key):
        batch = any(f"{key}.objects" in row for row in self.run.rows)
        paths = [item["path"] for item in self.run.last(f"{key}.objects")] if batch else [self.run.last(f"{key}.path")]
        return np.array([json.loads((self.run.files / path).read_text()) for path in paths])

    def table(self, key):
        text, number, _ = json.loads(self.run.file(key))["data"][0]
        return text, number, None  # Its pictures are in an artifact, which an offline run only stages.

    def curve(self, key):
        return [y for _, y in json.loads(self.run.file(f"{key}_table"))["data"]]

    def check_config(self):
        assert self.run.config == PLAIN
        assert (self.run.files / "attached" / "notes.txt").read_text() == "as attached"


class Jsonl:
    def __init__(self, run):
        self.run, self.scalars = run, run.scalars

    def _entry(self, key):
        ((step, entry),) = self.run.media[key]
        assert step == 7
        return entry

    def image(self, key):
        return self.run.file(self._entry(key)["path"]).read_bytes()

    video = audio = own_file = image

    def image_steps(self, key):
        return [step for step, _ in self.run.media[key]]

    def caption(self, key):
        return self._entry(key)["caption"]

    def text(self, key):
        return self._entry(key)["text"]

    def counts(self, key):
        return self._entry(key)["counts"]

    def points(self, key):
        return np.load(io.BytesIO(self.image(key)))

    def table(self, key):
        text, number, picture = json.loads(self.image(key))["rows"][0]
        return text, number, base64.b64decode(picture["data"])

    def curve(self, key):
        return [y for _, y in json.loads(self.image(key))["rows"]]

    def check_config(self):
        assert self.run.config == json.loads((self.run.folder / "config.run.json").read_bytes()) == PLAIN
        assert (self.run.folder / "attached" / "notes.txt").read_text() == "as attached"


class MLflow:
    def __init__(self, uri, experiment):
        self.client = mlflow.MlflowClient(uri)
        (self.run,) = self.client.search_runs([self.client.get_experiment_by_name(experiment).experiment_id])
        self.files = Path(self.client.download_artifacts(self.run.info.run_id, ""))

    def scalars(self, key):
        history = self.client.get_metric_history(self.run.info.run_id, _valid(key))
        # Its SQL stores keep infinity as the largest float.
        return [
            (each.step, each.value * 2 if abs(each.value) == sys.float_info.max else each.value) for each in history
        ]

    def _file(self, key, pattern="7.???"):
        (path,) = (self.files / "media" / safe_name(_valid(key))).glob(pattern)
        return path.read_bytes()

    video = audio = own_file = _file

    def image(self, key):
        (path,) = (self.files / "images").glob(f"{_valid(key).replace('/', '~')}?step?7?*.png")
        return path.read_bytes()

    def image_steps(self, key):
        return [int(re.search(r"step.(\d+)", path.name)[1]) for path in self.files.glob(f"images/{key}?step*.png")]

    def caption(self, key):
        return self._file(key, "7.caption.txt").decode()

    def text(self, key):
        return self._file(key).decode()

    def counts(self, key):
        return json.loads(self._file(key, "7.json"))["counts"]

    def points(self, key):
        return np.load(io.BytesIO(self._file(key)))

    def table(self, key):
        text, number, picture = json.loads(self._file(key, "7.json"))["data"][0]
        return text, number, (self.files / picture["filepath"]).read_bytes()

    def curve(self, key):
        return [y for _, y in json.loads(self._file(key, "7.json"))["data"]]

    def check_config(self):
        assert self.run.data.params == {key: str(value) for key, value in PLAIN.items()}
        assert (self.files / "attached" / "notes.txt").read_text() == "as attached"


class ClearML:
    def __init__(self, task):
        self.task = task
        self.lines = [event["msg"] for line in task.log.splitlines() for event in json.loads(line)]

    def scalars(self, key):
        title, series = _title_and_series(key)
        marked = [(step, SCALARS[key]) for step, _ in self.task.curve(title, f"{series} (not finite)")]
        return self.task.curve(title, series) + marked

    def image(self, key):
        return self.task.file(*map(safe_name, _title_and_series(key)))

    video = audio = own_file = image

    def image_steps(self, key):
        return [event["iter"] for event in self.task.of(*map(safe_name, _title_and_series(key)))]

    def text(self, key):
        # It joins lines that come together into one entry, and its own remarks may follow.
        rest = "\n".join(self.lines).partition(f"{key} at step 7: ")[2]
        return re.split(r"\n(?:\S+ at step 7: |.* - clearml\.\w+ - )", rest)[0]

    caption = text

    def counts(self, key):
        return self.task.plot(key)["y"]

    curve = counts

    def points(self, key):
        return np.load(io.BytesIO(self.image(key)))

    def table(self, key):
        text, number, picture = (column[0] for column in self.task.plot(key)["cells"]["values"])
        return html.unescape(text), number, self.task.file(key, picture)

    def check_config(self):
        stored = self.task.task["hyperparams"]["config"]
        assert {key: entry["value"] for key, entry in stored.items()} == {
            key: str(value) for key, value in PLAIN.items()
        }
        assert [path.read_text() for path in self.task.folder.rglob("notes.txt*") if path.is_file()] == ["as attached"]


def log_all(folder, trackers, notes):
    interpolated = OmegaConf.create({"lr": 0.1, "copy": "${lr}", "sizes": [1, 2]})
    with TrackerLogger(folder, trackers, strict=True, tracker_timeout=120) as logger:
        mode = enum.Enum("Mode", "FAST").FAST
        logger.log_config({**interpolated, "path": Path("a/b"), "none": None, "mode": mode, **STRINGS})
        notes.write_text("as attached")
        logger.log_file(notes)
        notes.write_text("changed")
        logger.log({**every_kind(), "molecule": Molecule("CCO")}, step=7)


def to_clearml(cache, replayed):
    if replayed:
        clearml = go_offline(cache)
        assert main(["replay", str(replayed), "--to", "clearml"]) == 0
        clearml.Task.current_task().close()
    else:
        task = start_task(cache)
        log_all(cache / "run", "clearml", cache / "notes.txt")
        task.close()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, database):
    folder, notes = tmp_path_factory.mktemp("runs") / "run", tmp_path_factory.mktemp("notes") / "notes.txt"
    log_all(folder, ["TensorBoard", "WANDB", "jsonl", MLflowTracker("mlflow", tracking_uri=database)], notes)
    return folder


DIRECT = ["jsonl", "wandb", "server", "python server", "mlflow", "clearml"]


@pytest.fixture(
    scope="module", params=[*DIRECT, *(f"{name} replay" for name in ("wandb", "server", "mlflow", "clearml"))]
)
def destination(request, folder, database, tmp_path_factory):
    if "mlflow" in request.param:
        if "replay" in request.param:
            assert main(["replay", str(folder), "--to", "mlflow", "--uri", database, "--project", request.param]) == 0
        yield MLflow(database, request.param)
        return
    if "clearml" in request.param:
        cache = tmp_path_factory.mktemp("clearml")
        assert in_process(to_clearml, cache, "replay" in request.param and folder, deadline=140) == 0
        yield ClearML(OfflineTask(cache))
        return
    if "replay" in request.param:
        source, folder = folder, tmp_path_factory.mktemp("replays") / "run"
        to = "wandb" if "wandb" in request.param else "tensorboard"
        assert main(["replay", str(source), "--to", to, "--out", str(folder)]) == 0
    if "server" in request.param:
        # From above: TensorBoard's hparams table has no metric values for the run that is its own log folder.
        with dashboard(folder.parent, fast="python" not in request.param) as server:
            yield Tensorboard(server, folder)
    else:
        yield Jsonl(read_run(folder)) if request.param == "jsonl" else Wandb(*offline_runs(folder))


def test_scalars(destination):
    exact = np.float32 if isinstance(destination, Tensorboard) else float
    for key, value in SCALARS.items():
        np.testing.assert_equal([(step, exact(got)) for step, got in destination.scalars(key)], [(7, exact(value))])


def test_pictures(destination):
    assert np.array_equal(decode(destination.image("../image")), PIXELS)
    assert destination.caption("../image") == "a <caption>"
    assert decode(destination.image("figure"))[10, 10].tolist() == [255, 0, 0, 255]
    assert destination.image_steps("figure") == [7]


@pytest.mark.parametrize("key", ["gif", "mp4"])
def test_video(destination, key):
    file = io.BytesIO(destination.video(key))
    if key == "gif" or isinstance(destination, Tensorboard):
        frames = [np.asarray(frame.convert("RGB")) for frame in PIL.ImageSequence.Iterator(PIL.Image.open(file))]
        assert PIL.Image.open(file).info["duration"] == 250
    else:
        frames = [frame.to_ndarray(format="rgb24") for frame in av.open(file).decode(video=0)]
    np.testing.assert_allclose(np.array(frames, int), FRAMES, atol=0 if key == "gif" else 4)


def test_audio(destination):
    with wave.open(io.BytesIO(destination.audio("audio"))) as clip:
        assert clip.getframerate() == 8000
        assert clip.readframes(9999) == SOUND.tobytes()


def test_text(destination):
    assert destination.text("text") == TEXT


def test_histogram(destination):
    assert destination.counts("histogram") == [25] * 4


def test_point_clouds(destination):
    np.testing.assert_allclose(destination.points("cloud"), [np.hstack([POINTS[0], np.rint(POINTS[1] * 255)])])
    np.testing.assert_allclose(destination.points("clouds"), POINTS)


def test_a_table(destination):
    text, number, picture = destination.table("table")
    assert (text, number) == (CELL, 1.5)
    assert isinstance(destination, Wandb) or np.array_equal(decode(picture), PIXELS)


def test_a_curve(destination):
    assert destination.curve("roc") == [0, 0.75, 1]
    if isinstance(destination, Jsonl):
        stored = json.loads(destination.image("roc"))
        assert (stored["columns"], [x for x, _ in stored["rows"]]) == (["fpr", "tpr"], [0, 0.5, 1])


def test_a_users_own_kind_is_stored_as_its_file(destination):
    assert destination.own_file("molecule") == b"CCO"


def test_masks_and_boxes(destination):
    if isinstance(destination, Wandb) and any("overlaid.masks.masks.path" in row for row in destination.run.rows):
        assert decode(destination.run.file("overlaid.masks.masks"))[39:41, 0].tolist() == [0, 2]
        boxes = json.loads(destination.run.file("overlaid.boxes.boxes"))
        assert (boxes["box_data"][0]["position"]["maxX"], boxes["class_labels"]) == (30, {"1": "cat"})
    else:
        assert np.array_equal(decode(destination.image("overlaid")), decode(overlaid().data))


def test_config_and_files(destination):
    destination.scalars("acc@1(%)")
    destination.check_config()


def test_every_line_is_strict_json_and_every_file_is_inside_the_folder(folder):
    def refuse(constant):
        raise AssertionError(constant)

    lines = [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert {line["format"] for line in lines} == {1}
    assert (lines[-1]["scalars"]["nan"], lines[-1]["scalars"]["-inf"]) == ("NaN", "-Infinity")
    assert re.fullmatch(r"media/\w+\.png", lines[-1]["media"]["../image"]["path"])


def test_awkward_histograms_and_pictures_in_every_destination(tmp_path):
    histograms = {"nan": [math.nan] * 3, "inf": [1, 2, math.inf], "none": [], "same": [7.0] * 5}
    histograms["bf16"] = torch.tensor([1, 1e5], dtype=torch.bfloat16)
    rgba = np.random.default_rng(0).integers(0, 256, (5, 7, 4), dtype=np.uint8)
    pictures = {"rgba": rgba, "hw": rgba[..., 0]}
    with our_warnings() as warned, TrackerLogger(tmp_path, ["tensorboard", "jsonl", "wandb", "console"]) as logger:
        logger.log({key: Histogram(values) for key, values in histograms.items()}, 1)
        logger.log({key: Image(pixels) for key, pixels in pictures.items()}, 2)
        logger.writer.add_scalar("scalar", 3, 2)
    assert sorted(text.split("'")[1] for text in warned) == ["inf", "nan", "none"]
    events, (wandb,), run = EventFiles(tmp_path), offline_runs(tmp_path), read_run(tmp_path)
    assert wandb.curve("scalar") == [(2, 3)]
    for key, count in {"inf": 2, "same": 5, "bf16": 2}.items():
        assert events.histogram(key).num == sum(wandb.last(f"{key}.values")) == count
    for key, pixels in pictures.items():
        stored = run.file(run.media[key][0][1]["path"]).read_bytes()
        for shown in (events.image(key), decode(wandb.file(key)), decode(stored)):
            assert np.array_equal(shown, pixels)
