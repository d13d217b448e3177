import contextlib
import inspect

import pytest
from playwright.sync_api import sync_playwright

from ignite_trackers import show_runs
from ignite_trackers.cli import main
from tests.support.browser import launch, when_read

# Playwright inspects the stack at each call. For the frames of xdist's worker, that would search all modules each time.
inspect.modulesbyfile["<string>"] = "__main__"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright) or pytest.skip("needs the browser on the PATH")


@pytest.fixture
def visit(browser):
    """Also checks that the page raises no error, and asks for nothing but its own address."""
    pages = []
    faults = []

    def visit(url, size=(1400, 1000), **options):
        def check(request):
            if not request.url.startswith(("data:", "about:", url.partition("#")[0].partition("?")[0])):
                faults.append(request.url)

        page = browser.new_page(viewport={"width": size[0], "height": size[1]}, **options)
        pages.append(page)
        page.on("request", check)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        page.goto(url)
        return page

    yield visit
    for page in pages:
        page.context.close()
    assert faults == []


@pytest.fixture
def served(visit):
    with contextlib.ExitStack() as servers:

        def served(location, view="", **options):
            return when_read(visit(f"{servers.enter_context(show_runs(location, port=0)).url}#{view}", **options))

        yield served


@pytest.fixture
def saved(visit, tmp_path_factory):
    def saved(location, view="", command=("report",), **options):
        path = tmp_path_factory.mktemp("page") / "page.html"
        assert main([*command, str(location), "--html", str(path)]) == 0
        return when_read(visit(f"{path.as_uri()}#{view}", **options))

    return saved


@pytest.fixture(params=["served", "saved"])
def shown(request):
    """The page must be the same either way."""
    return request.getfixturevalue(request.param)
