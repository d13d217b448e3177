"""The core works without the optional libraries."""

import configparser
import importlib
import io
import subprocess
import sys

import PIL.Image
import pytest

from ignite_trackers import (
    TrackerLogger,
    Video,
    read_run,
)
from tests.support.events import EventFiles
from tests.support.manual import ROOT
from tests.support.values import FRAMES
from tests.support.wandb_runs import offline_runs


def test_optional_libraries_load_on_first_use():
    code = (
        "import sys, ignite.handlers; a = {*sys.modules}; from ignite_trackers import *; print(*set(sys.modules) - a)"
    )
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert not loaded & {"wandb", "matplotlib", "pandas", "av", "IPython", "omegaconf", "tensorboardX", "moviepy"}
    assert not loaded & {"mlflow", "clearml", "apprise", "s3fs", "transformers", "lightning", "accelerate"}


@pytest.mark.parametrize(("library", "method"), [("pandas", "to_pandas"), ("matplotlib", "plot")])
def test_a_missing_library_names_its_extra(tmp_path, monkeypatch, library, method):
    with TrackerLogger(tmp_path) as logger:
        logger.log({"a": 1}, 1)
    for name in {library, *(name for name in sys.modules if name.startswith(f"{library}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"ignite-trackers\[\w+\]"):
        getattr(read_run(tmp_path), method)()


def test_video_without_moviepy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "moviepy", None)
    monkeypatch.setitem(sys.modules, "av", None)
    with TrackerLogger(tmp_path, ["tensorboard", "wandb"], strict=True) as logger:
        logger.log({"v": Video(FRAMES)}, 1)
    for file in (
        EventFiles(tmp_path).values["v"][0][1].image.encoded_image_string,
        offline_runs(tmp_path)[0].file("v"),
    ):
        assert PIL.Image.open(io.BytesIO(file)).n_frames == 4


@pytest.mark.parametrize(
    ("extra", "library"), [("huggingface", "transformers"), ("lightning", "lightning"), ("accelerate", "accelerate")]
)
def test_an_integration_names_the_extra_that_brings_its_framework(monkeypatch, extra, library):
    module = f"ignite_trackers.integrations.{extra}"
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"ignite-trackers\[{extra}\]"):
        importlib.import_module(module)
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    assert f"\n{library}>=" in setup["options.extras_require"][extra]
    assert library not in setup["options"]["install_requires"]
