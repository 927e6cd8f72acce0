"""The report, in a real browser."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.command import (
    BASE,
    ITEM_CF,
    get_newest_run,
    get_served_run,
    read_lists,
    read_manifest,
    read_metric,
    run_cli,
    write_csv,
)

TITLES = {
    "A": "<img src=x onerror=alert(1)>",
    "B": "[bold red]B[/] &amp; {{ 7*7 }}",
    "C": "</style><script>alert(2)</script>",
    "D": "bell\x07 \x1b[31mred \u202eflipped",
}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@contextmanager
def open_report(browser, run, width=1200):
    """Asserts that the page makes no other request, logs nothing and opens no dialog."""
    url, events = (run / "report.html").as_uri(), []
    with browser.new_page(viewport={"width": width, "height": 900}) as page:
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: events.append(request.url))
        page.goto(url)
        yield page
    assert events == [url]


def test_page_shows_the_summary_and_the_served_lists(browser, demo):
    _, run, _ = demo
    best = read_manifest(run)["best"]
    with open_report(browser, run) as page:
        ndcg = read_metric(run, "ndcg")
        assert page.inner_text("h1") == f"{best} ranks first, with NDCG@10 of {ndcg[best]:.4f}"
        expected_difference = (
            f"{ndcg[best] / ndcg['popular'] - 1:.1%} better than popular, statistically significant"
        )
        assert expected_difference in page.inner_text("#summary")
        assert page.locator("svg[role=img]").count() == 4
        user = page.inner_text("#users h3").split()[1]
        titles = page.locator("#users .lists > div").nth(1).locator("li").all_inner_texts()
        assert len(page.locator("#items .lists > div").all()) == 4
    stdout = run_cli("show", run, "--user", user, "--model", best).out
    for rank, (title, item) in enumerate(zip(titles, read_lists(run, best)[user], strict=True), 1):
        assert f"{rank:>2} {title} [{item}]" in stdout


def test_page_fits_a_360_pixel_viewport(browser, demo):
    with open_report(browser, demo[1], width=360) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_titles_and_ids_are_escaped_on_the_page_and_in_the_terminal(spark, browser, tmp_path):
    items = write_csv(
        tmp_path / "items.csv", [f"{item},{title}" for item, title in TITLES.items()], "item,title"
    )
    source = write_csv(tmp_path / "in.csv", BASE.replace("u", "<u>"))
    for _ in range(2):
        sets = (*ITEM_CF, f"items.path={items}")
        run_cli("run", "--input", source, "--output", tmp_path, sets=sets)
    escaped_titles = [*list(TITLES.values())[:3], r"bell\x07 \x1b[31mred \u202eflipped"]
    with open_report(browser, get_served_run(tmp_path)) as page:
        assert all(title in page.inner_text("#users") for title in [*escaped_titles, "<u>"])
        assert page.locator("img, script, u").count() == 0
        assert "Churn: 0.0%" in page.inner_text("#history")
    stdout = run_cli("show", tmp_path, "--user", "<u>1").out
    assert all(title in stdout for title in escaped_titles) and "\x1b" not in stdout


def test_tune_report_plots_the_metric_against_each_setting(browser, demo, tmp_path):
    sets = ("models.m.kind=rp3beta", "tune.trials=3")
    run_cli("tune", "--input", demo[0] / "sample/ratings.csv", "--output", tmp_path, sets=sets)
    with open_report(browser, get_newest_run(tmp_path)) as page:
        labels = [plot.get_attribute("aria-label") for plot in page.locator("#search svg").all()]
        assert {"NDCG against alpha", "NDCG against normalize"} <= set(labels)
        assert page.locator("#users .hit").count() > 0
