"""Sweeps to report on, the parts of a report, and a browser."""

import contextlib
import json
import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from orchestrator.ledger.reader import current_state
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.page.document import report_html
from orchestrator.report.page.history import SweepHistory, read_histories
from tests.end_to_end.support import REPOSITORY
from tests.orchestrator.support import Play, collapse, configured, progress
from trials.records import DeviceUsed, Ended, Evaluated, Started

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;</b>%{x}"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def browser_page(**options):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:  # CI installs it, and sets this variable
        (pytest.fail if os.environ.get("REQUIRE_ISOLATION") else pytest.skip)("needs chromium on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser,
    ):
        page = browser.new_page(**options)
        page.set_default_timeout(120_000)
        yield page


def measured(scores, batch_size=32, settled=8, millions=1, ms=1.0, device="cpu"):
    records = [Started(batch_size, 0, {"device": device, "model_parameters": str(millions * 10**6)})]
    for epoch, score in enumerate(scores, start=1):
        sizes = {"examples_per_second": 10.0 * batch_size, "peak_memory_mb": 50.0 + epoch}
        records += [DeviceUsed(36), progress(100 * epoch, settled, train_loss=1 / epoch, **sizes)]
        records.append(progress(100 * epoch, settled, inference_ms_per_example=ms))
        records.append(Evaluated(score, 100 * epoch, epoch == len(scores), max(scores[:epoch]), 100))
    return [*records, Ended("completed")]


def sweep_with_markup(folder):
    """Nine trials with a score and three that collapse, with markup wherever a user can put text."""
    play = Play(
        configured(
            folder,
            {"training.batch_size": [8, 32, 128], "style": [MARKUP, "plain", "other", "huge"]},
            name="a&amp;b",
            metric={"name": MARKUP, "goal": "maximize"},
            model={MARKUP: MARKUP},
            memory={"min_batch_size": 4, "limit": "80MB"},
        )
    )

    def records_of(trial):
        style, batch_size = trial.params["style"], trial.params["training.batch_size"]
        if style == "huge":
            return [*collapse()[:-1], Ended("collapsed", f"no room for {MARKUP}")]
        score, size = {MARKUP: (0.9, 60), "plain": (0.5, 4), "other": (0.5, 10)}[style]
        scores = [0.1, score - batch_size / 1000]
        return measured(scores, batch_size, millions=size, ms=size / 2, device=MARKUP)

    return play.run(records_of)


def stored_sweep(folder, name):
    """The state and the folder of a sweep that the first release wrote."""
    (ledger,) = (REPOSITORY / "tests/stored/format-1" / name).rglob("ledger.jsonl")
    (copy := folder.joinpath(*ledger.parts[-3:-1])).mkdir(parents=True)
    shutil.copy(ledger, copy)
    return current_state(SweepFolder(copy)), SweepFolder(copy)


def points(trace):
    return [(x, y) for x, y in zip(trace["x"], trace["y"], strict=True) if x is not None]


def by_name(figure):
    return {trace["name"]: trace for trace in figure["data"]}


def page_of(play):
    return report_html(play.state, play.folder)


def history_of(play, label="x"):
    return SweepHistory(label, play.state, read_histories(play.folder.ledger))


def figures_of(page):
    return json.loads(re.search(r'id="figures">(.*?)</script>', page)[1])
