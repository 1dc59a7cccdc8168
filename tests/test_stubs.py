"""Editors and type checkers see the optimizers' real constructors."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RIGHT = """\
import keras

import kopt
from kopt.experiments import compare
from kopt.rules import lerp

optimizer: kopt.Adam = kopt.AdamW(1e-3, weight_decay=0.1)
optimizer.beta_1 = 0.8
optimizer.learning_rate = float(optimizer.learning_rate) / 2
optimizer.groups[0].rate_scale = 2
optimizer.exclude_from_weight_decay(var_names=["bias"])
kopt.SGD(kopt.schedules.Linear(0.1), 0.9, groups=[kopt.Group("head", rate_scale=2)])
kopt.Muon(keras.optimizers.schedules.CosineDecay(1e-3, 100), exclude_layers=["head"]).routing()
kopt.Lookahead(kopt.Lion(lambda: 0.1, cautious=True), sync_period=3).summary()


class Own(kopt.Optimizer):
    learning_rate: float = kopt.number(1e-3)
    beta: float = kopt.number(0.9, "[0, 1)")
    elementwise = packable = True

    def rule(self, g, w, state, h):
        return lerp(g, w, h.beta), state


kopt.testing.check_optimizer(Own(1e-2, beta=0.5), kopt.Adam)
print(compare("data.csv", target="price", drop=["id"]).verdict)
"""
WRONG = """\
kopt.Adam(beta1=0.8)
kopt.Adam(beta_1="high")
kopt.Adam(learning_rate="1e-3")
kopt.Adagrad(cautious=True)
kopt.Lion(1e-4, 0.9, 0.99, 0.1)
kopt.Muon(ns_steps=2.5)
kopt.Adamw()
compare("data.csv", targte="price")
"""
WRONG_LINES = {len(RIGHT.splitlines()) + 1 + i for i in range(len(WRONG.splitlines()))}


@pytest.mark.parametrize(("tool", "top"), [("stubs", "kopt"), ("lab_stubs", "experiments")])
def test_the_stub_is_current_and_hides_no_other_source_from_mypy(tool, top):
    stub = runpy.run_path(str(ROOT / "tools" / f"{tool}.py"))["stub"]()
    advice = f"Run: python tools/{tool}.py > {top}/__init__.pyi"
    assert stub == (ROOT / top / "__init__.pyi").read_text(), advice
    assert list((ROOT / top).rglob("*.pyi")) == [ROOT / top / "__init__.pyi"]


@pytest.fixture
def project(tmp_path):
    """A user's folder. `site` holds kopt, since no checker follows an editable install."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "kopt", tmp_path / "site" / "kopt", ignore=ignored)
    shutil.copytree(ROOT / "experiments", tmp_path / "site/kopt/experiments", ignore=ignored)
    (tmp_path / "user.py").write_text(RIGHT + WRONG)
    config = {"include": ["user.py"], "extraPaths": ["site"]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    return tmp_path


def output_of(folder, *command, **environment):
    command, environment = [sys.executable, "-m", *command], os.environ | environment
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True
    ).stdout


@pytest.mark.slow
def test_mypy_finds_the_mistakes_and_nothing_else(project):
    skipped = "[mypy-jax.*,torch.*,keras.*]\nfollow_imports = skip\nignore_missing_imports = true\n"
    (project / "mypy.ini").write_text("[mypy]\n" + skipped)
    output = output_of(project, "mypy", "user.py", PYTHONPATH=str(project / "site"))
    assert {*map(int, re.findall(r"user.py:(\d+): error", output))} == WRONG_LINES, output
    assert 'did you mean "beta_1"' in output


@pytest.mark.slow
def test_the_source_behind_the_stubs_passes_mypy(tmp_path):
    output = output_of(
        ROOT, "mypy", "kopt/__init__.py", "experiments/__init__.py", f"--cache-dir={tmp_path}"
    )
    assert output.startswith("Success"), output


@pytest.mark.slow
def test_pyright_finds_the_mistakes_and_nothing_else(project):
    output = output_of(project, "pyright", "--outputjson", f"--pythonpath={sys.executable}")
    found = json.loads(output)["generalDiagnostics"]
    assert {x["range"]["start"]["line"] + 1 for x in found} == WRONG_LINES, found


class Editor:
    """Just enough of the language server protocol to ask Pyright what an editor would."""

    def __init__(self, server):
        self.server = server

    def tell(self, method, parameters, **more):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": parameters, **more})
        self.server.stdin.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self.server.stdin.flush()

    def ask(self, method, parameters):
        self.tell(method, parameters, id=method)
        while True:
            header = b"".join(iter(lambda: self.server.stdout.readline().strip(), b""))
            message = json.loads(self.server.stdout.read(int(re.search(rb"\d+", header)[0])))
            if message.get("id") == method:
                return message["result"]


@pytest.mark.slow
def test_an_editor_shows_the_arguments_from_the_rate_on_with_their_documentation(project):
    command = [sys.executable, "-m", "pyright.langserver", "--stdio"]
    file = {"uri": (project / "user.py").as_uri()}
    cursor = {"textDocument": file, "position": {"line": 1, "character": len("kopt.AdamW(")}}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        editor = Editor(server)
        folders = [{"uri": project.as_uri(), "name": "user"}]
        editor.ask("initialize", {"capabilities": {}, "workspaceFolders": folders})
        editor.tell("initialized", {})
        text = {"languageId": "python", "version": 1, "text": "import kopt\nkopt.AdamW()"}
        editor.tell("textDocument/didOpen", {"textDocument": file | text})
        (signature,) = editor.ask("textDocument/signatureHelp", cursor)["signatures"]
        offered = [x["label"] for x in editor.ask("textDocument/completion", cursor)["items"]]
        editor.tell("exit", {})
    assert signature["label"].startswith("(learning_rate: LearningRate = 0.001, weight_decay:")
    assert "Adam with decoupled weight decay" in str(signature["documentation"])
    assert "running average of the gradient" in str(signature["documentation"])
    assert next(x for x in offered if x.endswith("=")) == "learning_rate="
