import subprocess
import sys
from pathlib import Path

from tests.support.events import EventFiles

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits.py"


def test_the_example_learns_and_logs(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE, "--log-dir", tmp_path], capture_output=True, text=True, check=True)
    assert f"tensorboard --logdir {tmp_path}" in done.stdout
    assert "Warning" not in done.stderr
    run = EventFiles(tmp_path)
    losses, accuracy = run.scalars("loss-train/cross_entropy"), run.scalars("metrics-val/accuracy")
    assert losses[-1][1] < losses[0][1] / 2
    assert len(accuracy) == 5
    assert accuracy[-1][1] > 0.85
    assert len({rate for _, rate in run.scalars("lr-train/0")}) > 5
    assert run.keys() >= {"timing-train/secs_per_iter", "timing-train/secs_per_get_batch"}
    assert run.image("metrics-val/confusion").any()
    assert run.image("val/misclassified").any()
