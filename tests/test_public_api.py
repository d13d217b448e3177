"""What programs may rely on. A line of public_api.txt may gain optional arguments, and must never lose or move one."""

import inspect
from pathlib import Path

from ignite.engine import Events

import ignite_trackers
from ignite_trackers.report.runs import Run, Runs
from ignite_trackers.windows.means import Means

PUBLIC = {
    **{name: getattr(ignite_trackers, name) for name in ignite_trackers.__all__},
    "Means": Means,
    "Run": Run,
    "Runs": Runs,
}
LISTED = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()


def find(line):
    name, _, member = line.partition("(")[0].partition(".")
    return getattr(PUBLIC[name], member) if member else PUBLIC[name]


def arguments(function):
    function = function.__init__ if inspect.isclass(function) else function
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def test_every_listed_line_holds(monkeypatch):
    monkeypatch.setattr(Events, "__repr__", lambda event: f"Events.{event.name}")  # On Python 3.11.2 its own raises.
    found = [line.partition("(")[0] + (str(arguments(find(line))) if "(" in line else "") for line in LISTED]
    assert found == LISTED
    assert all(find(line) is not None for line in LISTED)


def test_every_public_name_is_listed():
    assert {line.partition("(")[0] for line in LISTED} >= PUBLIC.keys()


def test_every_public_method_is_documented():
    methods = [line for line in LISTED if callable(find(line)) or isinstance(find(line), property)]
    assert [line for line in methods if not inspect.getdoc(find(line))] == []
