import pytest

from ignite_trackers.storage.manifest import CurveExtent, StoredRun
from ignite_trackers.writer.resume import Checkpointed, Evidence, Launch, LaunchKind, Seen, decide, evidence_from_curves

CURVES = {"loss": (10, 100), "acc": (10, 100), "lr": (0, 5), "val/acc": (10, 100)}
RUN = StoredRun("stored", {name: CurveExtent(*extent) for name, extent in CURVES.items()})
OVER, ON = LaunchKind.STARTS_OVER, LaunchKind.GOES_ON


@pytest.mark.parametrize(
    ("steps", "position", "sign"),
    [
        ({"loss": [10], "acc": [10]}, None, OVER),
        ({"loss": [10]}, None, None),
        ({"loss": [5, 10]}, None, OVER),
        ({"loss": [50], "acc": [50]}, None, None),
        ({"loss": [50, 60], "acc": [50]}, None, ON),
        ({"acc": [50, 60]}, None, None),
        ({"lr": [0, 1], "val/acc": [10, 20]}, None, None),
        ({"acc": [10, 20]}, None, None),
        ({"loss": [50, 60]}, None, ON),
        ({"fid": range(500)}, None, None),
        ({"other loss": range(99)}, None, None),
        ({"other loss": [1, 2], "val/acc": [10]}, None, OVER),
        ({"other loss": range(100)}, None, OVER),
        ({"test/score": range(500)}, None, None),
        ({"loss": [60]}, 50, ON),
        ({"loss": [50], "acc": [50]}, 50, None),
        ({"val/acc": [60, 70]}, 50, None),
    ],
)
def test_what_the_curves_of_a_plain_loop_show(steps, position, sign):
    seen = {name: Seen(each[0], max(each), len(each)) for name, each in steps.items()}
    evidence = evidence_from_curves(Launch(RUN, seen=seen, loaded=position and Checkpointed("stored", position)))
    assert (evidence and evidence.kind) == sign


@pytest.mark.parametrize(
    ("mode", "saved_id", "sign", "run_id", "hides"),
    [
        ("auto", None, ON, "stored", True),
        ("auto", "stored", ON, "stored", True),
        ("auto", "other", ON, "other", False),
        ("auto", "stored", OVER, "fresh", False),
        ("auto", None, LaunchKind.ONLY_ADDS, "stored", False),
        ("append", None, OVER, "stored", False),
        ("new", "stored", ON, "fresh", False),
    ],
)
def test_which_run_a_launch_gets(mode, saved_id, sign, run_id, hides):
    start = decide(Launch(RUN, mode, 51, Checkpointed(saved_id, 50)), Evidence(sign, 50))
    assert (start.run.run_id if start.run.run_id in ("stored", "other") else "fresh") == run_id
    assert (start.is_new, start.resume_after is not None) == (run_id != "stored", hides)
