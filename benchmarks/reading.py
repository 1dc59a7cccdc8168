"""The memory that reading a table takes, under a cap: `python benchmarks/reading.py [ROWS]...`."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

CAP = 5
"""Times the file's size, on top of what Python and the libraries take."""
BLOCK = 100_000


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    for start in range(0, rows, BLOCK):
        frame = pd.DataFrame(rng.normal(size=(BLOCK, 16)).round(4)).add_prefix("x")
        frame["id"] = [f"r{i:08}" for i in range(start, start + BLOCK)]
        frame["city"] = rng.choice(["Oslo", "Köln", "New York"], BLOCK)
        frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(
            rng.integers(0, 900, BLOCK), "D"
        )
        frame["y"] = np.where(frame.x0 * frame.x1 + rng.normal(size=BLOCK) > 0, "yes", "no")
        frame.to_csv(path, mode="a", header=start == 0, index=False)


def read(path: Path) -> None:
    from kopt.experiments.tables import table
    from kopt.experiments.tables.options import Options
    from kopt.experiments.tables.problem import TableProblem

    size, before = path.stat().st_size, psutil.Process().memory_info().rss
    stages = {
        "read": lambda options: len(table.load(path, options).target.values),
        "read, split and encoded": lambda options: TableProblem(path, options).train.examples,
    }
    for stage, run in stages.items():
        start = time.monotonic()
        examples = run(Options(target="y"))
        added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        print(
            f"{size / 1e6:,.0f} MB {stage} ({examples:,} rows): {time.monotonic() - start:.0f} s, "
            f"{added / 1e6:,.0f} MB more, {added / size:.1f} times the file",
            flush=True,
        )


def read_under_cap(path: Path) -> None:
    """A limit on address space would count what is only reserved, so this watches what is used."""
    process = subprocess.Popen([sys.executable, __file__, str(path)])
    cap = CAP * path.stat().st_size + 2**30
    while process.poll() is None:
        if psutil.Process(process.pid).memory_info().rss > cap:
            process.kill()
            sys.exit(f"{path.name} took more than {cap / 1e6:,.0f} MB.")
        time.sleep(0.05)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].endswith(".csv"):
        read(Path(sys.argv[1]))
    else:
        for count in map(int, sys.argv[1:] or [1_000_000, 10_000_000]):
            with tempfile.TemporaryDirectory() as folder:
                write(file := Path(folder) / f"{count}.csv", count)
                read_under_cap(file)
