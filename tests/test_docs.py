"""The manual's examples run, and its tables are true."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from kopt.experiments import cli
from support.catalogue import NAMES
from support.lab import ROOT
from typer.testing import CliRunner

import kopt

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALLER = {"compare": ["--trials=1", "--seeds=1", "--epochs=1"], "train": ["--epochs=1"]}


def examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, folder, monkeypatch):
    if page.name == "fine-tuning.md" and not keras.__version__.startswith("3.15."):
        pytest.skip("It needs KerasHub, so `make oldest` runs it")
    monkeypatch.syspath_prepend(folder)
    names = {"__name__": "__main__"}
    for language, code in examples(page):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                program, command, *rest = shlex.split(line, comments=True)
                arguments = [command, *rest, *SMALLER.get(command, [])]
                done = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
                assert (program, done.exit_code) == ("kopt", 0), done.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_api_reference_is_what_the_docstrings_say():
    page = runpy.run_path(str(ROOT / "docs" / "api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(), "Run: python docs/api.py > docs/api.md"


def test_the_reference_table_has_every_optimizer_and_its_true_defaults():
    text = (ROOT / "docs" / "algorithms.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \|[^|\n]*\|[^|\n]*\| `(.*?)` \|", text, re.MULTILINE))
    assert sorted(rows) == sorted(NAMES)
    for name, defaults in rows.items():
        assert eval(f"dict({defaults})").items() <= getattr(kopt, name)().get_config().items()


def test_the_contract_is_listed_whole():
    text = (ROOT / "docs" / "writing.md").read_text()
    assert (
        dict(re.findall(r"^\| `(\w+)` \| ([^|]*) \|$", text, re.MULTILINE))
        == kopt.testing.PROPERTIES
    )


@pytest.mark.slow
def test_the_table_of_differences_is_what_its_script_prints():
    table = subprocess.check_output([sys.executable, ROOT / "docs" / "differences.py"], text=True)
    assert table in (ROOT / "docs" / "switching.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "mlp", "cnn"])
def test_mnist1d_reaches_its_published_accuracy(kind):
    suite = runpy.run_path(str(ROOT / "benchmarks" / "suite.py"))
    found = suite["published_accuracy"](kind, seeds=3)
    assert sum(found) / len(found) == pytest.approx(suite["PUBLISHED"][kind], abs=3)
