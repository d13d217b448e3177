"""What programs may rely on. A line of public_api.txt may gain optional arguments, and must never lose or move one."""

import inspect
from pathlib import Path

import ignite_trackers
from ignite_trackers.metrics.means import Means
from ignite_trackers.runs.run import Run

PUBLIC = {**{name: getattr(ignite_trackers, name) for name in ignite_trackers.__all__}, "Means": Means, "Run": Run}
# Of these, only the constructor and a monitor's `attach` are for users. The logger calls the rest.
CALLED_BY_US = ("Monitor", "Tracker", "Image", "Figure", "Video", "Audio", "Text", "Histogram", "PointCloud")


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def members(name, kind):
    if name.endswith("Monitor"):
        return {"attach": kind.attach}
    internal = name.endswith(CALLED_BY_US) and name not in ("Tracker", "MemoryTracker")
    return {} if internal else {key: item for key, item in vars(kind).items() if not key.startswith("_")}


def surface():
    for name, thing in PUBLIC.items():
        made_by_users = name not in ("Means", "Run", "Record", "Tracker", "TrackerError", "TrackerWarning")
        yield f"{name}{arguments(thing) if made_by_users else ''}", thing
        for key, member in members(name, thing).items() if inspect.isclass(thing) else ():
            yield f"{name}.{key}{arguments(member) if callable(member) else ''}", member


def test_the_public_surface_is_the_listed_one():
    listed = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()
    assert [line for line, _ in surface()] == listed


def test_every_public_method_is_documented():
    methods = {line: thing for line, thing in surface() if callable(thing) or isinstance(thing, property)}
    assert [line for line, method in methods.items() if not inspect.getdoc(method)] == []
