"""Runs the manual's snippets and the docstrings' examples, each beside a small trainer."""

import builtins
import doctest
import re
import symtable
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events

import ignite_trackers
from ignite_trackers import read_run
from ignite_trackers.core import at_exit
from ignite_trackers.windows.means import Means
from tests.support.manual import FRAMEWORKS, RECIPES, ROOT, snippets_in

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    if page not in (RECIPES, FRAMEWORKS)  # Those have tests of their own.
    for index, code in enumerate(snippets_in(page.read_text(encoding="utf-8")))
}
PUBLIC = {name: getattr(ignite_trackers, name) for name in ignite_trackers.__all__}
# A docstring's example has no room for imports.
KNOWN_TO_DOCSTRINGS = {**PUBLIC, "Engine": Engine, "Events": Events, "Path": Path, "torch": torch}


def readers_program():
    """What a reader has before adding a snippet, apart from a logger."""
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss_dict": {"mse": loss}}

    engines = {"trainer": Engine(step), "evaluator": Engine(step)}
    return {**engines, "model": model, "optimizer": optimizer, "loader": [torch.rand(2, 3, 8, 8)] * 4, "rank": 0}


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield {**readers_program(), "logger": ignite_trackers.TrackerLogger("runs/docs")}
    for logger in at_exit.open_owners():
        logger.close()


def globals_used_in(scope):
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(globals_used_in, scope.get_children()))


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_with_the_imports_that_it_shows_and_without_a_warning(name, namespace):
    exec(SNIPPETS[name], namespace)
    # A function that the snippet only defines hasn't run, and needs its imports too.
    used = globals_used_in(symtable.symtable(SNIPPETS[name], name, "exec"))
    assert used - {*namespace, *vars(builtins)} == set()


def test_the_snippet_for_a_resume_gives_the_unbroken_curve(tmp_path, monkeypatch):
    def crash():
        raise MemoryError

    for folder in ("unbroken", "broken"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "unbroken")
    exec(SNIPPETS["resume-0"], readers_program())
    unbroken = read_run("runs/a").scalars("loss-train/mse")

    monkeypatch.chdir(tmp_path / "broken")
    crashing = readers_program()
    crashing["trainer"].add_event_handler(Events.ITERATION_COMPLETED(once=7), crash)
    with pytest.raises(MemoryError):
        exec(SNIPPETS["resume-0"], crashing)
    exec(SNIPPETS["resume-0"], readers_program())
    run = read_run("runs/a")
    assert run.resumes == [4]
    assert run.scalars("loss-train/mse") == [(12, pytest.approx(unbroken[0][1]))]


@pytest.mark.parametrize("name", [*PUBLIC, "Means"])
def test_a_public_name_has_an_example_that_works(name, namespace):
    docstring = PUBLIC.get(name, Means).__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {**KNOWN_TO_DOCSTRINGS, **namespace}, name, None, None)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert (failed, tried > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
