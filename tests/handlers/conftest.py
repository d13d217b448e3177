import sys

import ignite.handlers
import pytest

from ignite_trackers import TensorboardLogger
from tests.support.events import EventFiles


@pytest.fixture(params=["torch", "tensorboardX", "ours"])
def logger(request, tmp_path, monkeypatch):
    """Each logger that writes event files."""
    if request.param == "ours":
        with TensorboardLogger(tmp_path) as logger:
            yield logger
        return
    if request.param == "torch":
        monkeypatch.setitem(sys.modules, "tensorboardX", None)  # Ignite prefers it where it can be imported.
    logger = ignite.handlers.TensorboardLogger(str(tmp_path))
    assert type(logger.writer).__module__.startswith(request.param)
    yield logger
    logger.close()


@pytest.fixture
def written(logger, tmp_path):
    def close_and_read():
        logger.close()
        return EventFiles(tmp_path)

    return close_and_read
