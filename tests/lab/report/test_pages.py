"""The report and the MLflow view in a real browser, and the exported tables."""

import csv
import math
import re
import shutil
import subprocess

import numpy as np
import psutil
import pytest
from kopt.experiments import compare
from kopt.experiments.report import charts, files
from kopt.experiments.storage import server
from playwright.sync_api import expect, sync_playwright
from support.lab import KOPT, QUICK, tiny
from support.synthetic import comparison

HOSTILE = "=cmd|<script>document.title='run'</script> $\\frac$ [a](b) <a href=x>%{y}</a>"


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


def opened(page, path):
    errors = []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(path.as_uri())
    expect(page.locator(".plot").last.locator(".trace").first).to_be_attached()
    assert not errors
    return page.locator(".plot").first


def lines_of(plot):
    return plot.evaluate("x => x.data.filter(t => t.name).reverse()")


def point_at(page, plot, x, y):
    plot.scroll_into_view_if_needed()
    place = plot.evaluate(
        "(p, [x, y]) => [[p._fullLayout.xaxis, x], [p._fullLayout.yaxis, y]]"
        ".map(([axis, at]) => axis._offset + axis.d2p(at))",
        [x, y],
    )
    plot.hover(position=dict(zip("xy", place, strict=True)), force=True)
    return plot.locator(".hovertext")


def test_a_report_leads_with_the_verdict_and_its_charts_can_be_explored(page, tmp_path):
    found = crowd()
    plot = opened(page, files.write([found], tmp_path))
    tops = [
        page.locator(x).first.bounding_box()["y"] for x in (".verdict", "pre", ".gaps", "table")
    ]
    assert tops == sorted(tops) and page.locator(".gaps .dot").count() == 24
    assert len({line["line"]["color"] for line in lines_of(plot)}) == 25

    page.get_by_role("button", name="none").click()
    page.get_by_label("optimizer3(").check()
    page.get_by_label("update", exact=True).check()
    (standing,) = [x for x in found.standings if x.entry.name.startswith("optimizer3(")]
    (line,) = lines_of(plot)
    assert line["y"] == pytest.approx(standing.curves("val_loss").mean(0), rel=1e-4)
    reading = point_at(page, plot, 50, line["y"][5])
    expect(reading).to_contain_text(f"validation loss {line['y'][5]:.4g}update 50")
    page.get_by_label("training loss").check()
    assert lines_of(plot)[0]["y"] == pytest.approx(standing.curves("train_loss").mean(0), rel=1e-4)


@pytest.mark.parametrize(
    ("media", "width"), [("screen", 390), ("screen", 950), ("screen", 1140), ("print", 700)]
)
def test_nothing_is_cut_off(page, tmp_path, media, width):
    if media == "screen":
        page.set_viewport_size({"width": width, "height": 800})
    opened(page, files.write([crowd()], tmp_path))
    if media == "print":
        # A browser lays a page out for paper without telling its scripts.
        page.emulate_media(media="print")
        page.add_style_tag(content=f"html {{ width: {width}px }}")
    beyond = page.eval_on_selector_all(
        "td, tbody th, pre, label, .gaps span, .gaps i, .plot text, .plot .main-svg",
        """(all, width) => all.filter(x => {
            const box = x.getBoundingClientRect();
            const spills = x.matches('td, th, pre') && x.scrollWidth > box.width + 1;
            return box.left < 0 || box.right > width || spills;
        }).map(x => x.outerHTML.slice(0, 99))""",
        width,
    )
    assert beyond == []


def test_a_report_is_offline_and_keeps_text_as_text(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    path = files.write([crowd(HOSTILE)], tmp_path)
    plot = opened(page, path)
    assert requests == [path.as_uri()] and path.parent == tmp_path
    assert page.title() == f"kopt: {HOSTILE}" and page.locator("script").count() == 2
    assert page.locator("tr.best th").first.inner_text() == HOSTILE
    assert page.locator("table").first.locator("tbody tr").count() == 25
    page.get_by_role("button", name="none").click()
    page.locator(".legend input").first.check()
    expect(point_at(page, plot, 5, lines_of(plot)[0]["y"][5])).to_contain_text(HOSTILE)
    assert page.locator("a").count() == 0

    first = next(csv.DictReader(path.with_suffix(".csv").read_text().splitlines()))
    assert first["contender"] == first["problem"] == f"'{HOSTILE}"
    assert not re.search(r"(?<!\\)[<\[]", path.with_suffix(".md").read_text())


def test_a_suite_gets_a_profile_of_shared_contenders(page, tmp_path):
    one = comparison({"a": [1.0], "b": [2.0], "c": [0.1]}, "one")
    two = comparison({"a": [math.inf], "b": [3.0]}, "two")
    assert charts.loss_ratios([one, two]) == {"b": [2, 1], "a": [1, math.inf]}
    page.goto(files.write([one, two], tmp_path).as_uri())
    expect(page.get_by_text("share of problems")).to_be_visible()
    assert page.locator("section h1").all_inner_texts() == ["one", "two"]


@pytest.mark.parametrize(
    "final", [{"a": [math.inf]}, {"a": [-1.0, -2.0], "b": [0.0, 0.0]}, {"a": [0.0]}, {"a": [5.0]}]
)
def test_odd_losses_still_make_a_report(final, tmp_path):
    assert "Leaderboard" in files.write([comparison(final)], tmp_path).read_text()
    files.save_picture([comparison(final)], tmp_path / "curves.png")


def drawn(page):
    """By each run's name, the colour and the last value of its validation loss."""
    card = page.locator("[data-testid=experiment-view-compare-runs-card]").filter(
        has=page.get_by_text("val_loss", exact=True)
    )
    chart = card.locator(".js-plotly-plot")
    expect(chart.locator(".scatterlayer .trace").first).to_be_attached(timeout=90_000)
    page.wait_for_function("x => x.data.every(t => t.y.length)", arg=chart.element_handle())
    lines = chart.evaluate(
        "x => x.data.map(t => [t.name, [t.marker.color.slice(0, 7), t.y.at(-1)]])"
    )
    return chart, dict(lines)


@pytest.mark.slow
def test_ui_shows_the_latest_summaries_survives_a_reload_and_reports_a_dead_server(folder, page):
    compare(tiny(), "adagrad(learning_rate=0.1)", **QUICK)
    result = compare(tiny(), ["adam", "sgd", "sgd(learning_rate=1e30)"], **QUICK)
    command = [KOPT, "ui", "--no-browser", "--port", str(server.free_port())]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        link = process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {
            c.laddr.ip for x in family for c in x.net_connections() if c.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"} and len(family) <= 4
        page.set_viewport_size({"width": 1366, "height": 768})
        page.goto(link)
        chart, lines = drawn(page)
        first, second, _ = result.rows
        winner = f"1. {first['contender']} (best)"
        assert lines[winner] == ["#0072B2", pytest.approx(first["val_loss"])]
        assert ["#D55E00", pytest.approx(second["val_loss"])] in lines.values() and len(lines) == 3
        expect(page.get_by_role("link", name=winner)).to_be_in_viewport()
        expect(page.get_by_text("has the lowest validation loss")).to_be_in_viewport()
        expect(chart.locator(".scatterlayer")).to_be_in_viewport(ratio=1)
        page.get_by_role("link", name=winner).click()
        for come_back in (page.go_back, page.reload):
            come_back()
            assert drawn(page)[1][winner] == lines[winner]

        family[0].kill()
        assert process.wait(30) == 1 and "server has stopped" in process.stderr.read()
    finally:
        process.terminate()
        process.wait()
    assert not psutil.wait_procs(family, timeout=10)[1]
