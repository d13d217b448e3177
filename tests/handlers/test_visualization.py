import pytest
import torch
from ignite.engine import Events

from ignite_trackers import Image, VisualizationHandler
from tests.support.engines import echo, our_warnings


def test_a_visualizer_writes_or_returns(logger, written):
    def visualizer(engine, given_logger, step, tag):
        assert given_logger is logger
        given_logger.writer.add_image(f"{tag}/written", torch.ones(3, 2, 4), step)
        return {"returned": Image(torch.zeros(2, 4), "a caption"), "count": engine.state.output}

    engine = echo()
    logger.attach(engine, VisualizationHandler("val", visualizer, lambda engine, event: 40), Events.COMPLETED)
    engine.run([3])
    run = written()
    assert run.image("val/written").shape == (2, 4, 3)
    assert run.image("val/returned").max() == 0
    assert run.text("val/returned/caption") == "a caption"
    assert run.scalars("val/count") == [(40, 3)]
    assert run.steps("val/written") == [40]


def test_a_failing_visualizer_warns_once_with_its_line(logger, written):
    def visualizer(engine, logger, step, tag):
        return {"inverse": 1 / engine.state.output}

    engine = echo()
    logger.attach(engine, VisualizationHandler("val", visualizer), Events.ITERATION_COMPLETED)
    with our_warnings() as warned:
        engine.run([0, 0, 2])
    assert len(warned) == 1
    assert "test_visualization.py" in warned[0]
    assert "ZeroDivisionError" in warned[0]
    assert written().scalars("val/inverse") == [(3, 0.5)]


def test_ctrl_c_in_a_visualizer_reaches_the_user(logger):
    def visualizer(*_):
        raise KeyboardInterrupt

    engine = echo()
    logger.attach(engine, VisualizationHandler("val", visualizer), Events.ITERATION_COMPLETED)
    with pytest.raises(KeyboardInterrupt):
        engine.run([0])


@pytest.mark.parametrize("visualizer", [None, lambda engine: None])
def test_a_wrong_visualizer_raises_at_once(visualizer):
    with pytest.raises(TypeError, match="visualizer must"):
        VisualizationHandler("val", visualizer)
