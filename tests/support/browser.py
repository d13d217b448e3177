"""The page in a real browser, read as a user reads it. PAGE_BROWSER=firefox takes Firefox in place of Chromium."""

import os
import re
import shutil

from tests.support.waiting import eventually

IS_FIREFOX = os.environ.get("PAGE_BROWSER") == "firefox"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

_FIGURE = "Bokeh.documents.flatMap(each => each.roots()).find(root => root.id == node.dataset.drawn)"
_SHAPES = f"""(node, kind) => {{
    const data = {_FIGURE}?.renderers.find(each => each.data_source.name == kind)?.data_source.data ?? {{}};
    const columns = Object.entries(data);
    const rowAt = (_, row) => Object.fromEntries(columns.map(([name, values]) => [name, values[row]]));
    return columns.length ? Array.from(columns[0][1], rowAt) : [];
}}"""
_PIXEL = f"""(node, [x, y]) => {{
    const view = Bokeh.index.get_one({_FIGURE});
    const box = view.el.getBoundingClientRect();
    return [box.left + view.frame.x_scale.compute(x), box.top + view.frame.y_scale.compute(y)];
}}"""
_RANGES = f"node => [{_FIGURE}.x_range, {_FIGURE}.y_range].map(range => [range.start, range.end])"
_ROWS = """table => {
    const textsOf = row => [...row.children].map(cell => cell.textContent.trim());
    const [head, ...rows] = [...table.querySelectorAll("tr")].map(textsOf);
    return rows.map(row => Object.fromEntries(row.map((text, column) => [head[column], text])));
}"""


def launch(playwright, *chromium_flags):
    """None if the browser isn't on the PATH. Chromium's headless shell opens a page in half the time."""
    names = ["firefox", "firefox-esr"] if IS_FIREFOX else ["chromium-headless-shell", "chromium", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if program and IS_FIREFOX:
        return playwright.firefox.launch(channel="moz-firefox", executable_path=program)
    flags = [*_QUIET, "--disable-gpu", *chromium_flags]
    return program and playwright.chromium.launch(executable_path=program, args=flags)


def shapes(plot, kind):
    """What the chart library was given to draw, with a dict for each line, band, box, dot, mark or flag."""
    return plot.evaluate(_SHAPES, kind)


def becomes(read, expected):
    """The page draws in the background, so what it shows has to be waited for."""
    seen = []
    try:
        eventually(lambda: seen.append(read()) or seen[-1] == expected)
    except AssertionError:
        assert seen[-1] == expected


def when_read(page):
    """A server that is short of time shows the first runs while it still reads the others."""
    page.locator("#findings .tally", has_not_text="Still reading").wait_for(state="attached")
    return page


def table_of(page):
    return page.locator("#table").evaluate(_ROWS)


def column_of(page, title):
    return [row.get(title, next(iter(row.values()))) for row in table_of(page)]


class Chart:
    def __init__(self, page, title, within="#charts"):
        self.page = page
        self.node = page.locator(f"{within} .chart").filter(has=page.get_by_label(f"Chart of {title}", exact=True))
        self.plot = self.node.locator(".plot")
        self.node.scroll_into_view_if_needed()
        self.node.locator("[data-drawn]").wait_for()
        page.locator("body:not([aria-busy])").wait_for()  # What is drawn may be from before the last change.

    def shapes(self, kind):
        return shapes(self.plot, kind)

    def lines(self):
        return [list(zip(line["x"], line["y"], strict=True)) for line in self.shapes("lines")]

    def ranges(self):
        return self.plot.evaluate(_RANGES)

    def text(self, part):
        return re.sub(r"\s+", " ", self.node.locator(part).text_content()).strip()

    def pixel(self, x, y):
        return self.plot.evaluate(_PIXEL, [x, y])

    def read_at(self, x, y):
        """What shows with the pointer there."""
        left, top = self.pixel(x, y)
        self.page.mouse.move(0, 0)
        self.page.mouse.move(left, top - 1)
        self.page.mouse.move(left, top)
        return self.text(".readout")

    def double_click(self):
        if IS_FIREFOX:  # Playwright's two clicks reach it as single ones.
            self.plot.dispatch_event("dblclick")
        else:
            self.plot.dblclick()

    def drag(self, first, last):
        middle = sum(self.ranges()[1]) / 2
        self.page.mouse.move(*self.pixel(first, middle))
        self.page.mouse.down()
        self.page.wait_for_timeout(350)  # People take aim, and chart libraries take that for a long press.
        self.page.mouse.move(*self.pixel(last, middle), steps=2)
        self.page.mouse.up()
