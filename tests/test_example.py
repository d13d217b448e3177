import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.events import EventFiles
from tests.support.scripts import torchrun

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits.py"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_learns_and_logs(tmp_path, ranks):
    command = [EXAMPLE, "--log-dir", tmp_path]
    if ranks == 1:
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    else:
        done = torchrun("--", *command, forks_ranks=True)
    assert done.returncode == 0, done.stderr
    (show,) = re.findall("To see the run: (.*)", done.stdout)
    with subprocess.Popen([*shlex.split(show), "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        first_line = server.stdout.readline()
        server.kill()
    assert first_line.startswith("The page is at http://127.0.0.1:")
    assert len(re.findall(r"val +step", done.stdout)) == 5
    assert "TrackerWarning" not in done.stderr
    if ranks == 1:  # A healthy run prints only its progress. The launcher and other libraries have their own remarks.
        assert re.sub(r".*(Deprecation|Future)Warning: .*\n.*\n", "", done.stderr) == ""
    run = EventFiles(tmp_path)
    losses, accuracy = run.scalars("loss-train/cross_entropy"), run.scalars("metrics-val/accuracy")
    assert losses[-1][1] < losses[0][1] / 2
    assert len(accuracy) == 5
    assert accuracy[-1][1] > 0.85
    assert len({rate for _, rate in run.scalars("lr-train/0")}) > 5
    assert run.keys() >= {"timing-train/secs_per_iter", "timing-train/secs_per_get_batch"}
    assert run.image("metrics-val/confusion").any()
    assert run.image("val/misclassified").any()
