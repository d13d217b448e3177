import argparse
import dataclasses
import io
import math
import sys
import wave

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from ignite_trackers import (
    Audio,
    PointCloud,
    TrackerLogger,
    Video,
    read_run,
)
from ignite_trackers.core.config import plain_config
from ignite_trackers.core.errors import ErrorReporter
from tests.support.engines import our_warnings
from tests.support.values import FRAMES

STEREO = np.array([[0, 1, -2], [0.5, math.nan, 2]])


@pytest.mark.parametrize(
    ("data", "frames"),
    [
        (torch.tensor([0, 1, -1.0]), [[0], [32767], [-32767]]),
        (torch.tensor([[0, 1, -1]], dtype=torch.bfloat16), [[0], [32767], [-32767]]),
        (STEREO, [[0, 16384], [32767, 0], [-32767, 32767]]),
        (STEREO.T, [[0, 16384], [32767, 0], [-32767, 32767]]),
        (np.array([5, -32768], np.int16), [[5], [-32768]]),
        (np.array([128, 0], np.uint8), [[0], [-32768]]),
        (np.array([2**30, 0], np.int32), [[16384], [0]]),
    ],
)
def test_audio(data, frames):
    with wave.open(io.BytesIO(Audio(data, 16000).wav)) as clip:
        assert clip.getframerate() == 16000
        assert np.frombuffer(clip.readframes(9), np.int16).reshape(-1, clip.getnchannels()).tolist() == frames


@pytest.mark.parametrize(
    ("shape", "size"), [((3, 5, 7), (5, 7)), ((4, 1, 5, 7), (5, 7)), ((4, 5, 7, 4), (5, 7)), ((2, 4, 3, 5, 7), (5, 16))]
)
@pytest.mark.parametrize("format", ["gif", "mp4"])
def test_video_layouts_and_odd_sizes(shape, size, format):
    video = Video(torch.rand(shape), format=format)
    assert video.file
    assert video.gif[1:] == size


def test_a_video_file_is_read_when_it_is_given(tmp_path):
    path, content = tmp_path / "film.MP4", Video(FRAMES, format="mp4").file
    path.write_bytes(content)
    video = Video(path)
    path.unlink()
    assert (video.format, video.file, video.gif.width) == ("mp4", content, 16)


def test_mp4_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match=r"ignite-trackers\[video\]"):
        Video(FRAMES, format="mp4")


def test_point_clouds_of_different_sizes_and_with_nan():
    cloud = PointCloud([torch.ones(1, 3), torch.tensor([[0, 0, 0], [math.nan, 0, 0], [2, 2, 2]])])
    assert cloud.points[..., 0].tolist() == [[1, 1], [0, 2]]
    assert "NaN" in cloud.warning()


def test_colours_in_the_last_three_columns():
    assert PointCloud([[0.5, 0, 0, 255, 10, 0]]).points.tolist() == [[[0.5, 0, 0, 255, 10, 0]]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Audio(torch.zeros(8, 100)),
        lambda: Audio(torch.zeros(0)),
        lambda: Audio(torch.zeros(9), sample_rate=0),
        lambda: Video(FRAMES, fps=0),
        lambda: Video(FRAMES, format="avi"),
        lambda: Video("film.txt"),
        lambda: PointCloud(torch.zeros(5, 2)),
        lambda: PointCloud(torch.zeros(5, 3), torch.zeros(4, 3)),
    ],
)
def test_wrong_arguments_raise_at_once(make):
    with pytest.raises(ValueError, match=r"shape|must"):
        make()


@dataclasses.dataclass
class Settings:
    inner: object
    dtype: object = torch.bfloat16


def test_configs_of_any_class():
    config = Settings(argparse.Namespace(tags={"b", "a"}, clip=math.inf, n=np.int64(2), big=torch.zeros(50, 50)))
    inner = {"tags": ["a", "b"], "clip": "inf", "n": 2, "big": "Tensor of shape (50, 50)"}
    assert plain_config(config, ErrorReporter()) == {"inner": inner, "dtype": "torch.bfloat16"}


def test_a_config_loses_only_what_cannot_be_read():
    config = {"hydra": OmegaConf.create({"fine": 1, "broken": "${nowhere}"})}
    config["itself"] = config
    with our_warnings() as warned:
        plain = plain_config(config, ErrorReporter())
    assert plain == {"hydra": {"fine": 1, "broken": "(not logged)"}, "itself": "(not logged)"}
    assert "'config/hydra/broken'" in warned[0]
    assert "contains itself" in warned[1]


def test_an_omegaconf_config_as_it_is(tmp_path):
    TrackerLogger(tmp_path, config=OmegaConf.create({"lr": 0.1, "a": {"copy": "${lr}", "in": ["${lr}"]}})).close()
    assert read_run(tmp_path).config == {"lr": 0.1, "a": {"copy": 0.1, "in": [0.1]}}
