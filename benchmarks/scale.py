"""Time and memory at ten times the usual size: `python benchmarks/scale.py`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import in_new_process, machine

KOPT = str(Path(sys.executable).with_name("kopt"))


def measure(title: str, *arguments: str) -> None:
    seconds, megabytes = in_new_process(KOPT, "compare", *arguments)
    print(f"{title:<16}{seconds:6.0f} s{megabytes:7} MB", flush=True)


def table(path: Path, rows: int) -> str:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 8)).round(4)).add_prefix("x")
    frame["kind"] = rng.choice(list("abcde"), rows)
    frame["y"] = np.where(frame.x0 * frame.x1 + rng.normal(size=rows) > 0, "yes", "no")
    frame.to_csv(path, index=False)
    return str(path)


if __name__ == "__main__":
    print(machine())
    for trials in (200, 2000):
        measure(f"{trials} trials", "-oadam", f"--trials={trials}", "--seeds=5", "--epochs=2")
    for count in (4, 40):
        optimizers = [f"-oadam(beta_1={0.5 + i / 100:.2f})" for i in range(count)]
        measure(f"{count} contenders", *optimizers, "--trials=1", "--seeds=1", "--epochs=2")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100_000, 1_000_000):
            options = [
                "--target=y",
                "-oadam",
                "--trials=2",
                "--seeds=1",
                "--epochs=2",
                "--batch-size=256",
            ]
            measure(f"{rows} rows", table(Path(folder) / "table.csv", rows), *options)
