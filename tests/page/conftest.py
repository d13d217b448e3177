import contextlib
import inspect

import pytest
from playwright.sync_api import sync_playwright

from ignite_trackers import show_runs
from ignite_trackers.cli import main
from tests.support.browser import launch, when_read
from tests.support.processes import free_port

# Playwright inspects the stack at each call. For the frames of xdist's worker, that would search all modules each time.
inspect.modulesbyfile["<string>"] = "__main__"

# Chromium then keeps one renderer and what it has compiled, and doesn't optimise code that runs for a second.
SHORT_VISITS = [
    "--renderer-process-limit=1",
    "--disable-site-isolation-trials",
    "--js-flags=--no-flush-bytecode --no-opt --no-maglev --min-semi-space-size=64 --initial-old-space-size=512",
]


@pytest.fixture(scope="package")
def tab():
    """One for all tests, since a browser takes longer to start a tab than to draw the page."""
    with sync_playwright() as playwright:
        browser = launch(playwright, *SHORT_VISITS) or pytest.skip("needs the browser on the PATH")
        yield browser.new_page()


@pytest.fixture
def visit(tab):
    """Loads an address anew. Also checks that the page raises no error, and asks for nothing but its own address."""
    allowed = ["data:", "about:"]
    faults = []
    listeners = {
        "request": lambda request: request.url.startswith(tuple(allowed)) or faults.append(request.url),
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Failed to load" in message.text or faults.append(message.text),
    }

    def visit(url, size=(1400, 1000)):
        tab.goto("about:blank")
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.mouse.move(0, 0)
        allowed.append(url.partition("#")[0].partition("?")[0])
        tab.goto(url)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


@pytest.fixture(scope="package")
def port():
    """At the same address, Bokeh's script needs no compiling again."""
    return free_port()


@pytest.fixture
def served(visit, port):
    with contextlib.ExitStack() as last_server:

        def served(location, view="", **options):
            last_server.close()
            server = last_server.enter_context(show_runs(location, port=port))
            return when_read(visit(f"{server.url}#{view}", **options))

        yield served


@pytest.fixture
def saved(visit, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "page.html"  # Always the same address, as with `port`.

    def saved(location, view="", command=("report",), **options):
        path.unlink(missing_ok=True)
        assert main([*command, str(location), "--html", str(path)]) == 0
        return when_read(visit(f"{path.as_uri()}#{view}", **options))

    return saved


@pytest.fixture(params=["served", "saved"])
def shown(request):
    """The page must be the same either way."""
    return request.getfixturevalue(request.param)
