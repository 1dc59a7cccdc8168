"""Each part has one room, and imports point down."""

import ast
import graphlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import kopt.experiments
import pytest

import kopt

ROOT = Path(__file__).parents[1]
LAB = "cli api tracking report execution protocol storage training analysis contenders tables "
LAB += "problems seeding userfiles files records errors"
CORE = "_api testing integration algorithms optimizer state engine settings model "
CORE += "schedules rules docstrings backend"


def name_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    name = ".".join(parts if parts[0] == "kopt" else ("kopt", *parts))
    return name.removesuffix(".__init__")


FILES = {name_of(x): x for top in ("kopt", "experiments") for x in (ROOT / top).rglob("*.py")}


def imports(name):
    """Those inside functions and under `TYPE_CHECKING` too."""
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else None
            module = ".".join(filter(None, [base, node.module]))
            for alias in node.names:
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in FILES else module


IMPORTS = {name: set(imports(name)) for name in FILES}


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= FILES.keys()


@pytest.mark.parametrize(("package", "order"), [("kopt", CORE), ("kopt.experiments", LAB)])
def test_imports_point_down(package, order):
    def room(name):
        return name.removeprefix(f"{package}.").partition(".")[0]

    own = [x for x in FILES if x.startswith(f"{package}.") and room(x) != "experiments"]
    floors = {name: order.split().index(room(name)) for name in own}
    assert {room(name) for name in own} == set(order.split())
    assert [(a, b) for a in own for b in IMPORTS[a] if floors.get(b, 99) < floors[a]] == []


@pytest.mark.parametrize("top", ["kopt", "experiments"])
def test_a_packages_top_holds_few_loose_files(top):
    assert len([*(ROOT / top).glob("*.py")]) <= 8


@pytest.mark.parametrize(
    ("library", "rooms"),
    [
        ("tensorflow", ("kopt.backend.tensorflow", "kopt.experiments.training.runners.tensorflow")),
        ("jax", ("kopt.backend.jax", "kopt.experiments.training.runners.jax")),
        ("torch", ("kopt.backend.torch",)),
        ("mlflow", ("kopt.experiments.storage.client", "kopt.experiments.storage.bulk")),
        ("pandas", ("kopt.experiments",)),
        ("kopt.experiments", ("kopt.experiments",)),
    ],
)
def test_a_library_is_imported_in_its_own_room_only(library, rooms):
    users = [x for x in FILES if any(f"{y}.".startswith(f"{library}.") for y in IMPORTS[x])]
    assert users and [x for x in users if not x.startswith(rooms)] == []


@pytest.mark.slow
def test_protocol_and_analysis_are_tested_without_any_framework():
    blocked = dict.fromkeys(["tensorflow", "keras", "mlflow"])
    tests = ["-q", "tests/lab/protocol/test_protocol.py", "tests/lab/analysis/test_leaderboard.py"]
    code = f"import sys, pytest; sys.modules.update({blocked}); sys.exit(pytest.main({tests}))"
    environment = os.environ | {"KOPT_LAZY_IMPORT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (kopt, kopt.schedules, kopt.testing, kopt.experiments)
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_class_and_function_documents_its_arguments(name):
    public = PUBLIC[name]
    has_own_arguments = not inspect.isclass(public) or inspect.isfunction(public.__init__)
    arguments = inspect.signature(public).parameters if has_own_arguments else {}
    described = re.findall(r"^    \**(\w+): \S", inspect.getdoc(public), re.MULTILINE)
    assert public.__doc__ and [x for x in arguments if x not in described] == []
