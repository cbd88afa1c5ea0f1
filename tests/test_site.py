"""The built site in a browser, opened from disk."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.needs("selenium", "material", "mkdocstrings")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    return folder


def test_no_table_overflows_and_nothing_comes_from_another_host(site, chromium):
    overflowing = """return [...document.querySelectorAll("article table")]
        .filter((table) => table.scrollWidth > table.closest("article").clientWidth + 1)
        .map((table) => table.rows[0].innerText)"""
    sources = 'return [...document.querySelectorAll("[src], link[rel=stylesheet]")].map((one) => one.src ?? one.href)'
    for page in sorted(set(site.rglob("*.html")) - {site / "404.html"}):
        chromium.get(page.as_uri())
        assert chromium.execute_script(overflowing) == [], page.name
        assert all(source.startswith("file:") for source in chromium.execute_script(sources) if source), page.name


@pytest.mark.parametrize(
    ("query", "page"), [("fk.two_sample_test", "reference/fastkernels"), ("--unknown", "few-shot")]
)
def test_search(site, chromium, query, page):
    from selenium.webdriver.support.wait import WebDriverWait

    chromium.get((site / "tutorials/cka-loss.html").as_uri())
    chromium.find_element("name", "query").send_keys(query)
    links = WebDriverWait(chromium, 30).until(
        lambda _: chromium.find_elements("css selector", f'.md-search-result__link[href*="{page}.html"]')
    )
    assert links[0].get_attribute("href").startswith(site.as_uri())
