"""The HTML report, in headless Chromium."""

import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from ranks import pool
from reference import WIDTH, Block, BreakingBlock, Stack, data
from torch import nn
from torch.profiler import profile

import shardpass

NAMES = ['<img src=x onerror="window[`hit`]=1">', "</script><script>hit=1</script>", "a&amp;'\\(b"]

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium, which .ci/run installs")


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({name: BreakingBlock() for name in [*NAMES, "\u202eevil\0"]})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


def write_pages(folder):
    named = shardpass.shard_compile(Named(), policy=Block, memory_budget="1 MB")
    shardpass.explain(named).save_html(folder / "uncalled.html")
    with profile():
        named(data(2, WIDTH)).sum().backward()
    report = shardpass.explain(named)
    report.save_html(folder / "named.html")
    (folder / "notebook.html").write_text(report._repr_html_(), encoding="utf-8")
    deep = shardpass.shard_compile(Stack(depth=80), policy="blocks.*")
    shardpass.explain(deep, args=(torch.ones(2, WIDTH),)).save_html(folder / "deep.html")
    with pytest.raises(shardpass.ShardpassError, match="Cannot write"):
        report.save_html(folder)


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    pool(2).run(write_pages, folder=folder)
    mishaps = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)

        def open_page(name):
            address = (folder / f"{name}.html").as_uri()
            page = browser.new_page(offline=True)
            page.on("request", lambda request: request.url == address or mishaps.append(request))
            page.on("pageerror", mishaps.append)
            page.on("console", lambda message: mishaps.append(message.text))
            page.goto(address)
            return page

        yield open_page
    assert not mishaps


def test_names_stay_text(visit):
    page = visit("named")
    shown = page.locator("td button").all_inner_texts()
    assert shown == [f"blocks.{name}" for name in [*NAMES, "\\u202eevil\\x00"]]
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    for name in NAMES:
        page.get_by_role("button", name=f"blocks.{name}").click()
        lines = page.locator(".inserted:visible summary").all_inner_texts()
        assert lines and all(name in line for line in lines)
    assert page.evaluate("window.hit") is None


def test_the_page_has_budget_waits_reasons_and_eager_regions(visit):
    page = visit("named")
    assert page.locator(".level.budget").inner_text() == "budget 976.6 KiB"
    assert page.locator("th").last.inner_text() == "measured wait"
    assert "the budget has room for it" in page.locator("tbody").inner_text()
    assert "reference.py" in page.locator("#eager-regions").inner_text()
    assert "Call the model" in visit("uncalled").locator("#graphs").inner_text()


def test_eighty_blocks_fold_search_and_zoom(visit):
    page = visit("deep")
    assert page.locator(".lane.reduce_scatter .bar").count() == 81
    assert page.locator(".line:visible").count() < 55
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.fill("#search", "blocks.7")
    shown = page.locator(".line:visible > summary").all_inner_texts()
    assert sum(line.startswith("region") for line in shown) == 2
    assert page.locator(".reduce_scatter.inserted:visible").count() == 1
    page.fill("#search", "= tanh_backward(")
    assert page.locator("#found").inner_text() == "80 lines"
    page.fill("#search", "")
    assert page.locator(".graph:visible").count() == 2
    assert "the same" in page.locator(".fold:visible > summary").first.inner_text()

    bar = page.locator(".lane.all_gather .bar").nth(40)
    before = bar.bounding_box()["width"]
    page.fill("#zoom", "3")
    assert bar.bounding_box()["width"] > 7 * before


def test_a_notebook_gets_the_working_page_in_a_frame(visit):
    frame = visit("notebook").frame_locator("iframe")
    frame.locator("#search").fill("no such thing")
    assert frame.locator("#found").inner_text() == "0 lines"
