"""Runs the manual's snippets and the docstrings' examples, each beside a small trainer."""

import doctest
import math
import re
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events

import ignite_trackers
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


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Conv2d(3, 3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(engine, batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss_dict": {"mse": loss}}

    given = {"model": model, "optimizer": optimizer, "loader": [torch.rand(2, 3, 8, 8)] * 4, "rank": 0}
    engines = {"trainer": Engine(step), "evaluator": Engine(step), "logger": ignite_trackers.TrackerLogger("runs/docs")}
    yield {**PUBLIC, **given, **engines, "Engine": Engine, "math": math, "torch": torch, "Events": Events, "Path": Path}
    for logger in at_exit.open_owners():
        logger.close()


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_runs_without_a_warning(name, namespace):
    exec(SNIPPETS[name], namespace)


@pytest.mark.parametrize("name", [*PUBLIC, "Means"])
def test_a_public_name_has_an_example_that_works(name, namespace):
    example = doctest.DocTestParser().get_doctest(PUBLIC.get(name, Means).__doc__, namespace, name, None, None)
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
