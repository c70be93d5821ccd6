import re
import shutil

import pytest

from tests.support.reports import STATEMENT, finding, full_summary, summary
from tests.support.shared import shared_trace
from torchtidy import Report, analyze
from torchtidy.model.summary import Lane, RankRow
from torchtidy.report import html


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and afterwards checks that it logged nothing and requested nothing."""
    path = tmp_path / "report.html"
    problems, pages = [], []

    def open_page(text=None, **options):
        path.write_text(text or html.render(full_summary()), encoding="utf-8")
        page = browser.new_page(**options)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def listed(page):
    return page.locator(".finding:visible").evaluate_all("cards => cards.map(card => card.dataset.pattern)")


def test_the_first_screen_answers_three_questions(visit):
    answers = visit(viewport={"width": 1280, "height": 720}).locator(".answers")
    assert re.search(
        r"100 ms.*70\.0 ms.*1\.43x.*Title of split-cat.*model\.py:20", answers.inner_text(), re.S
    )
    box = answers.bounding_box()
    assert box["y"] + box["height"] < 720


def test_findings_can_be_sorted_and_filtered(visit):
    page = visit()
    assert listed(page) == ["split-cat", "host-sync"]
    page.select_option("#order", "place")
    assert listed(page) == ["host-sync", "split-cat"]
    page.select_option("#safety", "exact")
    assert listed(page) == ["split-cat"]
    page.fill("#search", "zero_grad")
    assert listed(page) == ["zero-grad-fill"]
    page.fill("#search", "nowhere")
    assert page.is_visible("#no-match")
    page.click(".first")
    assert page.is_visible("#finding-1 .hit")


def test_the_keyboard_reaches_the_fix_and_the_benchmark(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    assert page.inner_text("#finding-1 .hit").strip() == STATEMENT

    def tab_to(label):
        for _ in range(40):
            page.keyboard.press("Tab")
            if (
                page.evaluate("document.activeElement.ariaLabel || document.activeElement.textContent")
                == label
            ):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {label}")

    tab_to("Copy the fix")
    page.get_by_text("Copied", exact=True).wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == "joined = x"
    tab_to("Benchmark of the pass")
    assert "not measured on CUDA" in page.inner_text("#bench-split-cat:visible")
    assert "counts from a simulated GPU" in page.inner_text("#bench-split-cat:visible")


def test_it_fits_a_phone_in_light_and_dark(visit):
    page = visit(viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    def background():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert background() < 50
    page.click("#theme")
    assert background() > 200


def test_a_notebook_shows_it_with_working_links(visit):
    frame = visit(f"<meta charset=utf-8>{Report(full_summary())._repr_html_()}").frame_locator("iframe")
    frame.get_by_text("Pass: split-cat").click()
    assert frame.locator("#pass-split-cat .manual").is_visible()


def test_a_clean_run_has_a_page_too(visit):
    assert "Nothing found" in visit(html.render(summary())).inner_text(".answers")


def test_every_link_lands_inside_the_file():
    page = html.render(full_summary())
    links = set(re.findall(r'<a [^>]*href="(.*?)"', page))
    assert {"#pattern-split-cat", "#pass-split-cat", "#bench-split-cat"} <= links
    assert links <= {f"#{target}" for target in re.findall(r' id="(.*?)"', page)}


def test_a_huge_run_stays_under_2_mb():
    huge = full_summary()
    graph = "value_12 = linear(value_11, weight_3, None)  # float32[64, 128]\n" * 200
    spans = [(number * 1e-5, 5e-6) for number in range(3000)]
    huge.findings = huge.minor = [finding(graph_before=graph, graph_after=graph, spans=spans)] * 300
    huge.step_view.lanes = [Lane("stream", [(*span, "kernel" * 50) for span in spans])] * 8
    huge.ranks = [
        RankRow(rank=n, step_time_s=1, steps=1, kernels=1, breakdown=huge.breakdown) for n in range(2000)
    ]
    assert len(html.render(huge).encode()) < 2_000_000


def test_the_largest_real_trace_stays_under_2_mb(tmp_path):
    analyze(shared_trace("mi300-sd35-compile")).save(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 2_000_000
