"""The report as the command writes it, in headless Chromium."""

import contextlib

import pytest

from orchestrator.config.loader import load_config
from orchestrator.report.page.document import comparison_html
from tests.orchestrator.report.support import MARKUP, browser_page, sweep_with_markup
from tests.orchestrator.support import Play, configured
from tests.support import command


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    return sweep_with_markup(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page.context.browser


@contextlib.contextmanager
def opened(browser, path, width=1300):
    """Fails on any request, error or dialog."""
    surprises = []
    with browser.new_page(offline=True, viewport={"width": width, "height": 1500}) as page:
        page.set_default_timeout(120_000)
        page.on("request", lambda request: request.url == path.as_uri() or surprises.append(request.url))
        page.on("console", lambda message: message.type != "error" or surprises.append(message.text))
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog.message) or dialog.dismiss())
        page.goto(path.as_uri())
        yield page
    assert surprises == []


@pytest.fixture(scope="module")
def page(browser, play):
    path, result = play.folder.path / "report.html", command("report", play.loaded.path)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{path}\n", "")
    with opened(browser, path) as page:
        yield page


def marks(page):
    return {
        name: page.locator(f"#{name} .cartesianlayer .point").count() for name in page.evaluate("figures")
    }


def downloaded(page, play, name):
    with page.expect_download() as download:
        page.get_by_text(f"Download {name}").click()
    download.value.save_as(path := play.loaded.path.with_name(name))
    return load_config(path)


def column(page, section, number):
    return page.locator(f"#{section} tbody td:nth-child({number})").all_inner_texts()


def test_every_chart_is_drawn_offline(page):
    assert marks(page) == {
        **{"scores": 18, "losses": 18, "cost": 3, "importance": 2, "settled": 6, "speed": 3, "memory": 3},
        **{"parameter-1": 13, "parameter-2": 13, "inference": 12, "size": 12},
    }
    assert page.locator("#size .textpoint").all_text_contents() == ["002", "001"]
    assert page.locator("#parameter-1 .y2tick").text_content() == "no score"
    assert page.locator("#settled .shape-label-text").text_content() == "floor 4"
    assert page.locator("#scores .xtitle").text_content() == "examples seen"


def test_the_ranking_sorts_by_number_with_blanks_last(page):
    assert column(page, "ranking", 2)[:3] == ["001", "005", "009"]
    page.get_by_role("button", name="examples/s").click()
    assert column(page, "ranking", 9) == [*["80"] * 3, *["320"] * 3, *["1,280"] * 3, *["-"] * 3]
    page.get_by_role("button", name="examples/s").click()
    assert column(page, "ranking", 9)[::3] == ["1,280", "320", "80", "-"]


def test_users_markup_stays_text(page):
    assert page.title() == "a&amp;b: sweep report" and page.locator("img, body b").count() == 0
    assert column(page, "pruned", 4) == [f"no room for {MARKUP}"] * 3
    assert MARKUP in column(page, "ranking", 6)
    assert page.locator("#scores .ytitle").text_content() == MARKUP
    assert MARKUP in page.locator("#inference p").inner_text() and MARKUP in column(page, "next", 2)[1]
    assert page.locator("#parameter-2 .xtick").first.text_content().endswith("<b>&amp;</b>%{x}")
    page.locator("#parameter-2 .cartesianlayer .point").first.hover(force=True)
    assert f"style={MARKUP}" in page.locator("#parameter-2 .hovertext").text_content()
    page.locator("#speed .cartesianlayer .point").first.hover(force=True)
    assert f"style={MARKUP}" in page.locator("#speed .hovertext").text_content()
    page.locator("#scores .cartesianlayer .point").last.hover(force=True)
    assert f"style={MARKUP}" in page.locator("#scores .hovertext").text_content()


def test_the_downloaded_config_gives_the_winners_settings(page, play):
    loaded = downloaded(page, play, "winner.yaml")
    params = {key: space.values[0] for key, space in loaded.config.parameters.items()}
    assert dict(loaded.settings(params)) == dict(play.loaded.settings(play.state.winner().params))


def test_the_page_ends_with_a_config_to_try_next(page, play):
    assert page.locator("section").last.get_attribute("id") == "next"
    assert column(page, "next", 3) == ["2, 8, 32, 128", f"{MARKUP}, plain, other"]
    spaces = downloaded(page, play, "next.yaml").config.parameters
    assert (spaces["training.batch_size"].values, spaces["style"].values[0]) == ([2, 8, 32, 128], MARKUP)


def test_a_comparison_is_drawn_on_a_narrow_screen(browser, play, tmp_path):
    other = sweep_with_markup(tmp_path)
    (path := tmp_path / "both.html").write_text(
        comparison_html([play.folder, other.folder]), encoding="utf-8"
    )
    with opened(browser, path, width=400) as page:
        charts = {"cost-1": 6, "winners-1": 4, "parameter-1-1": 26, "parameter-1-2": 26}
        assert marks(page) == charts | {"inference": 22, "size": 22}
        assert page.locator("#sweeps th").count() == 3 and page.locator("img, body b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert page.locator("#sweeps .scroll").evaluate("each => each.scrollWidth <= each.clientWidth")


def test_a_file_that_cannot_be_written_is_named_with_the_fix(tmp_path):
    play = Play(configured(tmp_path, {}))
    result = command("report", play.loaded.path, "--output", tmp_path)
    assert result.returncode == 2
    assert result.stderr == f"cannot write {tmp_path}: Is a directory. Name another file with --output\n"
