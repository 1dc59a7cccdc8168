"""The report and the MLflow view in a real browser, and the exported tables."""

import csv
import math
import re
import shutil
import subprocess
from itertools import combinations

import numpy as np
import psutil
import pytest
from kopt.experiments import compare
from kopt.experiments.report import figures, files
from kopt.experiments.storage import server
from playwright.sync_api import expect, sync_playwright
from support.lab import KOPT, QUICK, tiny
from support.synthetic import comparison

HOSTILE = "=cmd|<script>document.title='run'</script> $\\frac$ [a](b)"


@pytest.fixture
def page():
    browser = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if browser is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(
            viewport={"width": 1500, "height": 1000}
        )
        page.route(
            lambda url: not url.startswith(("file:", "http://127.0.0.1")),
            lambda route: route.abort(),
        )
        yield page


def crowd(problem="made-up"):
    rng = np.random.default_rng(len(problem))
    names = [HOSTILE, *(f"optimizer{i}(beta_2=0.99), batch 64, warmup-cosine" for i in range(23))]
    final = {name: rng.lognormal(-1 + i / 12, 0.03, 3) for i, name in enumerate(names)}
    return comparison(final | {"unstable": [1.0, math.inf, 1.0]}, problem)


def test_a_report_of_25_contenders_is_offline_legible_and_keeps_text_as_text(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    path = files.write([crowd(HOSTILE)], tmp_path)
    page.goto(path.as_uri())
    assert requests == [path.as_uri()] and path.parent == tmp_path
    assert page.title() == f"kopt: {HOSTILE}" and page.locator("script, a").count() == 0
    assert page.locator("tr.best td").first.inner_text() == HOSTILE
    assert page.locator("table").first.locator("tbody tr").count() == 25
    assert page.locator("svg").count() == 3
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    boxes = page.eval_on_selector_all(
        "svg text", "all => all.map(x => x.getBoundingClientRect().toJSON())"
    )
    assert (
        min(
            min(box["height"], max(box["width"], 99 * (box["height"] > box["width"])))
            for box in boxes
        )
        >= 9
    )

    def overlap(a, b):
        return all(
            min(a[high], b[high]) - max(a[low], b[low]) > 3
            for low, high in (("left", "right"), ("top", "bottom"))
        )

    assert not [pair for pair in combinations(boxes, 2) if overlap(*pair)]

    first = next(csv.DictReader(path.with_suffix(".csv").read_text().splitlines()))
    assert first["contender"] == first["problem"] == f"'{HOSTILE}"
    assert not re.search(r"(?<!\\)[<\[]", path.with_suffix(".md").read_text())


def test_a_suite_gets_a_profile_of_shared_contenders(page, tmp_path):
    one = comparison({"a": [1.0], "b": [2.0], "c": [0.1]}, "one")
    two = comparison({"a": [math.inf], "b": [3.0]}, "two")
    assert figures.loss_ratios([one, two]) == {"b": [2, 1], "a": [1, math.inf]}
    page.goto(files.write([one, two], tmp_path).as_uri())
    expect(page.get_by_text("share of problems")).to_be_visible()
    assert page.locator("section h1").all_inner_texts() == ["one", "two"]


@pytest.mark.parametrize(
    "final", [{"a": [math.inf]}, {"a": [-1.0, -2.0], "b": [0.0, 0.0]}, {"a": [0.0]}, {"a": [5.0]}]
)
def test_odd_losses_still_make_a_report(final, tmp_path):
    assert "Leaderboard" in files.write([comparison(final)], tmp_path).read_text()


@pytest.mark.slow
def test_ui_opens_the_latest_final_runs_grouped_in_distinct_colours(folder, page):
    compare(tiny(), ["sgd", "adagrad"], **QUICK)
    result = compare(tiny(), ["adam", "sgd"], **QUICK)
    process = subprocess.Popen(
        [KOPT, "ui", "--no-browser", "--port", str(server.free_port())],
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        link = process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {
            c.laddr.ip for x in family for c in x.net_connections() if c.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"} and len(family) <= 4
        page.goto(link)
        chart = page.locator(".js-plotly-plot").first
        expect(chart.locator(".scatterlayer .trace").first).to_be_attached(timeout=90_000)
        lines = chart.evaluate(
            "x => x.data.filter(t => t.mode === 'lines+markers')"
            ".map(t => [t.uuid, t.marker.color, t.y.at(-1)])"
        )
        shown = {name.removeprefix("tag.legend.").rstrip("\u200b"): rest for name, *rest in lines}
        means = dict(zip(result.leaderboard.contender, result.leaderboard.val_loss, strict=True))
        assert shown == {
            "adam": ["#2272b4", pytest.approx(means["adam"])],
            "sgd": ["#de7921", pytest.approx(means["sgd"])],
        }
        assert chart.bounding_box()["width"] > 600
    finally:
        process.terminate()
        process.wait()
    assert not psutil.wait_procs(family, timeout=10)[1]
