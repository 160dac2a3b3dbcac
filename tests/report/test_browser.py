"""The page in headless Chromium, which must be on PATH."""

import shutil

import pandas as pd
import pytest

import scdensmap as dm
from tests.report.helpers import HOSTILE_LABELS, make_hostile_study

pytestmark = pytest.mark.slow
_BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    dm.write_report(make_hostile_study(), path)
    return path.as_uri()


@pytest.fixture
def page():
    sync_api = pytest.importorskip("playwright.sync_api")
    executable_path = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=_BROWSER_FLAGS)
        yield browser.new_page(offline=True)
        browser.close()


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (360, "screen"), (680, "print")])
def test_page_loads_offline_and_fits_its_width(page, report_url, width, media):
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    page.goto(report_url)
    assert [url for url in urls if not url.startswith("data:")] == [report_url]
    assert not errors
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) == 5
    assert min(image_widths) > 200
    assert set(page.locator(".findings strong").all_text_contents()) == set(HOSTILE_LABELS)
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1


def test_table_can_be_downloaded(page, report_url):
    page.goto(report_url)
    with page.expect_download() as download:
        page.get_by_text("variability_comparisons.tsv").click()
    table = pd.read_csv(download.value.path(), sep="\t", encoding="utf-8-sig")
    assert set(table["group"]) == {"'=1+1", *HOSTILE_LABELS[1:]}
