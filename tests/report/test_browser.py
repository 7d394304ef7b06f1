"""Each page in Chromium. The tests share one browser."""

import shutil

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from page_support import MARKUP_NAME, SWEEP, create_evaluation
from playwright.sync_api import sync_playwright

from tlreid_ext.data.images import list_images
from tlreid_ext.data.records import Record
from tlreid_ext.evaluation.comparison import compare_evaluations
from tlreid_ext.gallery.result import Match, SearchResult
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.report.clusters import write_cluster_page
from tlreid_ext.report.evaluation import write_report
from tlreid_ext.report.provenance import Provenance
from tlreid_ext.report.search import write_search_page

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")

TIMEOUT_MILLISECONDS = 120_000  # the other tests may be using every core
PAGE_NAMES = ["test", "search", "cluster"]
DESKTOP, PHONE, PAPER = ({"width": width, "height": 800} for width in (1280, 360, 700))
BROWSER_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
STYLE_RULES = ["color-contrast", "scrollable-region-focusable", "target-size"]  # those that a theme or width affects
FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll("body *:not(svg *)")]
    .filter(element => element.checkVisibility() && element.getBoundingClientRect().right > innerWidth)
    .map(element => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def page_directory(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    provenance = Provenance(["test", MARKUP_NAME, "x" * 200], settings={"name": "</script>"})
    first, second = (create_evaluation(dataset.images, seed=s, noise=1.5, mislabel=True, rerank="all") for s in (0, 1))
    first.masks, first.splits.name = MaskStore(dataset.masks, dataset.images), MARKUP_NAME
    analyses = {
        "comparisons": [compare_evaluations(first, second, ("a", "b"))],
        "sweeps": [SWEEP],
    }
    with pytest.MonkeyPatch.context() as monkeypatch:  # the time of axe-core grows with the element count
        monkeypatch.setattr("tlreid_ext.report.queries._MAX_QUERIES", 10)
        monkeypatch.setattr("tlreid_ext.report.comparison._QUERIES_PER_MODEL", 1)
        write_report(directory / "test.html", [first], top_k=1, provenance=provenance, **analyses)

    (crops := directory / "crops").mkdir()
    names = f"{MARKUP_NAME}.jpg", "second.jpg", "x" * 120 + ".jpg"
    paths = [shutil.copy(path, crops / name) for path, name in zip(list_images(dataset.query), names, strict=False)]
    results = [
        SearchResult([Match(path, distance + i, i == 0, MARKUP_NAME, "door") for i, path in enumerate(paths)])
        for distance in (0.2, 0.3, 0.1)
    ]
    write_search_page(directory / "search.html", paths, {"none": results, "bar": results}, provenance=provenance)
    records = [Record(path, MARKUP_NAME, "door") for path in paths]
    arrays = np.array([0, 0, -1]), np.array([0.5]), np.ones(3)
    write_cluster_page(directory / "cluster.html", records, *arrays, crops, provenance)
    return directory


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS.split())


@pytest.fixture(scope="module")
def tab(browser):
    (page := browser.new_page(offline=True)).set_default_timeout(TIMEOUT_MILLISECONDS)
    return page


@pytest.fixture
def open_page(tab, page_directory):
    """Return a function that opens a page offline. A request, a script error or a policy violation fails the test."""
    problems = []
    listeners = {
        "request": lambda request: request.is_navigation_request() or problems.append(request.url),
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: message.type != "error" or problems.append(message.text),
    }

    def open_page(name, viewport=DESKTOP):
        tab.set_viewport_size(viewport)
        tab.emulate_media(media="screen")
        tab.goto((page_directory / f"{name}.html").as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


def get_visible_texts(scope, selector):
    return scope.locator(f"{selector}:visible").all_text_contents()


@pytest.mark.parametrize("name", PAGE_NAMES)
def test_page_is_accessible_and_unclipped_on_desktop_phone_and_paper(name, open_page):
    page, backgrounds = open_page(name), []
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth >= 64)")
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    for viewport, color_scheme, media in (
        (DESKTOP, "light", "screen"),
        (PHONE, "dark", "screen"),
        (PAPER, "dark", "print"),
    ):
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=color_scheme, media=media)
        assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []
        backgrounds.append(page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))"))
        if media == "screen":
            rules = {"runOnly": STYLE_RULES} if viewport is PHONE else {}
            results = Axe().run(page, options={"resultTypes": ["violations"], "preload": False, **rules})
            assert results.violations_count == 0, results.generate_report()
    assert [red > 128 for red in backgrounds] == [True, False, True]
    assert page.locator(".card:visible").count() == page.locator(".card").count()
    assert MARKUP_NAME in page.inner_text("body")
    assert (page.locator("script").count(), page.locator("[onerror]").count()) == (1, 0)


def test_every_card_and_method_is_readable_without_scripts(browser, page_directory):
    page = browser.new_page(java_script_enabled=False, offline=True)
    page.goto((page_directory / "test.html").as_uri(), timeout=TIMEOUT_MILLISECONDS)
    assert page.locator("img:visible").count() == page.locator("img").count() > 50
    assert page.locator("input:visible, select:visible, button:visible").count() == 0
    page.locator("summary", has_text="All queries").press("Enter")
    assert page.locator("details tbody tr:visible").count() >= 12


def test_any_method_is_shown_beside_any_other(open_page):
    section = open_page("test").locator("section", has_text="The lowest AP comes first")
    assert len(get_visible_texts(section.locator(".card").first, ".strip-title b")) == 3
    for method in ("none", "k-reciprocal", "ca-jaccard", "bar", "bar-plus"):
        section.locator(f"[value={method}]").set_checked(method in ("k-reciprocal", "bar"))
    assert get_visible_texts(section.locator(".card").first, ".strip-title b") == [
        "k-reciprocal",
        "bar",
        "true matches",
    ]
    assert section.locator(".card:visible").count() == 3
    section.get_by_role("button", name="Show all").click()
    assert section.locator(".card:visible").count() == section.locator(".card").count() > 3


def test_table_is_sorted_by_number_and_filtered(open_page):
    table = open_page("test", PHONE).locator("details", has_text="All queries")
    table.locator("summary").press("Enter")
    values = [*map(float, get_visible_texts(table, "td:nth-child(5)"))]
    for is_descending in (False, True):
        table.get_by_role("button", name="plain AP").press("Enter")
        assert [*map(float, get_visible_texts(table, "td:nth-child(5)"))] == sorted(values, reverse=is_descending)
    name = get_visible_texts(table, "tbody th")[4]
    table.get_by_label("Filter").fill(name.upper())
    assert (get_visible_texts(table, "tbody th"), table.locator("output").inner_text()) == ([name], "1 of 12")


def test_cards_are_sorted_and_filtered(open_page):
    page = open_page("search")
    titles = get_visible_texts(page, "h3")
    page.get_by_label("Sort").select_option(label="distance of the first match, lowest first")
    assert get_visible_texts(page, "h3") == [titles[2], titles[0], titles[1]]
    page.get_by_label("Filter").fill("#1 0.300")
    assert get_visible_texts(page, "h3") == ["second.jpg"]


def test_image_is_enlarged_beside_its_query_by_keyboard_and_by_click(open_page):
    page = open_page("search", PHONE)
    page.get_by_label("bar", exact=True).focus()
    for key in ("Tab", "Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert get_visible_texts(page, "dialog .path") == [f"{MARKUP_NAME}.jpg", "crops/second.jpg"]
    assert page.locator("dialog img").last.bounding_box()["height"] > 250
    assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Escape")
    page.locator(".tiles .true img:focus").wait_for()
    page.locator(".subject img").nth(1).click()
    assert get_visible_texts(page, "dialog .path") == ["second.jpg"]
