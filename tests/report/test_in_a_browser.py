"""The report of a sweep with four axes and diverged trials, as chromium shows and prints it."""

import dataclasses
import io
import itertools
import shutil

import pytest

from tests.support.records import checked, findings, report, trial

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def html():
    records = []
    for devices, lr, size, name, seed in itertools.product((1, 2), (0.1, 1e6), (50, 100), "ab", (0, 1)):
        keys = {
            "devices": devices,
            "lr": lr,
            "batch_size": size,
            "args": {"a_rather_long_name": name * 20},
            "seed": seed,
        }
        seconds, status = (10 + seed) / devices**0.7, "diverged" if lr > 1 else "finished"
        each = trial([0.5, 0.9 - seed / 50], seconds, [{"forward": 5}] * devices, status, **keys)
        records.append(checked(each if lr < 1 else dataclasses.replace(each, speed=None), "randomness"))
    return report(findings(*records, target=0.8, price=3600))["report.html"]


def opened(browser, html, **options):
    page = browser.new_page(offline=True, **options)
    page.set_content(html)
    return page


def test_a4_has_every_column_up_to_the_last(browser, html):
    from pypdf import PdfReader

    page = opened(browser, html, viewport={"width": 703, "height": 1000})  # A4 within its margins
    last_cells = page.locator("#configurations td:last-child, #trials td:last-child").all_inner_texts()
    printed = "".join(each.extract_text() for each in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages)
    assert printed.count("diverged") >= sum("diverged" in text for text in last_cells) == 8 + 16
    assert printed.count("not_equivalent") >= sum("not_equivalent" in text for text in last_cells) == 8 + 16
    page.emulate_media(media="print")  # chromium would shrink a page that is too wide, but other browsers cut it
    assert page.evaluate("[...document.querySelectorAll('table')].every(t => t.getBoundingClientRect().right <= 703)")


def test_on_a_phone_a_rows_name_stays_in_view_beside_its_last_column(browser, html):
    page = opened(browser, html, viewport={"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for table in ("#configurations", "#trials"):
        assert page.locator(table).evaluate("table => (table.scrollLeft = 9999, table.scrollLeft)") > 0
        name, last = (page.locator(f"{table} .chosen > {cell}").bounding_box() for cell in ("th", "td:last-child"))
        assert name["x"] >= 0 and name["x"] + name["width"] <= last["x"] and last["x"] + last["width"] <= 375


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_page_and_its_plots_follow_the_theme(browser, html, theme):
    page = opened(browser, html, color_scheme=theme)

    def is_light(selector, style):
        colour = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{style}")
        return int(colour.removeprefix("rgb(").partition(",")[0]) > 128

    paper = {is_light("body", "backgroundColor"), is_light("#step svg path", "fill")}
    ink = {is_light("#answer p", "color"), is_light("#step svg text", "fill")}
    assert (paper, ink) == ({theme == "light"}, {theme == "dark"})


def test_no_interval_bar_covers_another(browser, html):
    bars = [each.bounding_box() for each in opened(browser, html).locator("[id^=efficiency-bar]").all()]
    centres = sorted(bar["x"] + bar["width"] / 2 for bar in bars)
    assert len(bars) == 4 and all(right - left > 4 for left, right in itertools.pairwise(centres))
