"""The example of a third-party destination, read back from Trackio's own store."""

import json
from pathlib import Path

from tests.support.scripts import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"

# Trackio reads TRACKIO_DIR when it is imported, so it gets a process of its own.
SCRIPT = """
import json, math, sys, torch
sys.path.append(sys.argv[1])
from trackio.sqlite_storage import SQLiteStorage
from trackio_tracker import TrackioTracker
from ignite_trackers import Image, TrackerLogger

state = None
for steps in ([1, 2], [3]):
    config = {"lr": 0.1, "_target_": "Net"}
    with TrackerLogger("run", ["jsonl", TrackioTracker("digits")], config=config, strict=True) as logger:
        if state:
            logger.load_state_dict(state)
        for step in steps:
            logger.log({"loss": step / 2 if step < 3 else math.nan, "note": "a", "x": Image(torch.ones(2, 2))}, step)
        state = logger.state_dict()
(name,) = SQLiteStorage.get_runs("digits")
found = {"rows": SQLiteStorage.get_logs("digits", name), "config": SQLiteStorage.get_run_config("digits", name)}
open("found.json", "w").write(json.dumps({**found, "name": name, "run_id": state["run_id"]}))
"""


def test_a_resumed_run_is_one_run_with_its_config_numbers_and_pictures(tmp_path):
    local = {"TRACKIO_DIR": str(tmp_path / "store"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_script("train.py", EXAMPLES, cwd=tmp_path, variables=local)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    rows = [(row["step"], str(row["loss"]).lower(), row["note"]) for row in found["rows"]]
    assert rows == [(1, "0.5", "a"), (2, "1.0", "a"), (3, "nan", "a")]
    assert found["name"] == f"run-{found['run_id']}"
    assert found["config"].items() >= {"lr": 0.1, "config_target_": "Net"}.items()
    assert len(list((tmp_path / "store").rglob("*.png"))) == 3


def test_it_is_short():
    assert len((EXAMPLES / "trackio_tracker.py").read_text().splitlines()) < 60
