"""A built wheel and a git URL each install, and run beside a user's own `experiments` folder."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support.lab import ROOT, strict_json

SOURCES = ["kopt", "experiments", "kopt_launcher.py", "pyproject.toml", "README.md"]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source / "dist", source)
    (path,) = (source / "dist").glob("*.whl")
    homes = {"kopt": "kopt", "experiments": "kopt/experiments"}
    files = {
        f"{home}/{x.relative_to(source / name)}"
        for name, home in homes.items()
        for x in (source / name).rglob("*.*")
    }
    packed = {name for name in zipfile.ZipFile(path).namelist() if ".dist-info" not in name}
    assert packed == files | {"kopt_launcher.py"}
    return path


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "kopt"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_it_installs_and_compares_outside_the_checkout(requirement, tmp_path, folder):
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, source)
    venv.create(environment)
    python = environment / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement(source)
    )
    # The dependencies are borrowed. A plain path doesn't run the hook that finds the checkout.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (folder / "experiments").mkdir()
    (folder / "experiments" / "__init__.py").write_text("MINE = True\n")
    (folder / "check.py").write_text(
        "import experiments, kopt.experiments.problems\n"
        f"assert experiments.MINE and kopt.experiments.__file__.startswith({str(site)!r})\n"
        "problem = kopt.experiments.problems.load('digits')\n"
    )
    # As a user has it, without the tests' quick compiler settings.
    plain = {
        k: x for k, x in os.environ.items() if k not in ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")
    }
    command = [
        "compare",
        "check.py:problem",
        "-osgd",
        "-oadam",
        "--trials=3",
        "--seeds=2",
        "--json",
    ]
    result = strict_json(run(environment / "bin" / "kopt", *command, env=plain))
    assert min(row["test_accuracy"] for row in result["leaderboard"]) > 0.95
    assert "Leaderboard" in Path(result["report"]).read_text()
