"""Peak memory, each case in a process of its own, on Linux.

python benchmarks/memory.py [state] [study]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def megabytes(name: str) -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024 // 10**6


def wide(layers: int, optimizer: Any = None) -> Any:
    """About 4.2 million weights in each layer."""
    import keras

    hidden = [keras.layers.Dense(2048, "relu") for _ in range(layers)]
    model = keras.Sequential([keras.Input((2048,)), *hidden, keras.layers.Dense(1)])
    model.compile(**({"optimizer": optimizer} if optimizer else {}), loss="mse")
    return model


def child(case: str, *details: str) -> None:
    """Prints the peak, and how far that is above the imports."""
    import numpy as np

    import kopt

    if case != "state":
        from kopt.experiments import Problem, compare
        from kopt.experiments.storage.client import Client

        Client()
    x = np.random.default_rng(0).normal(size=(100, 2048)).astype("float32")
    before = megabytes("VmRSS")
    if case == "study":
        optimizers = ["adam", "adamw", "nadam", "adamax", "adabelief", "radam"][: int(details[0])]
        given = [f"{name}(learning_rate=1e-5)" for name in optimizers]
        problem = Problem(lambda: wide(5), (x, x[:, :1]))
        compare(problem, given, seeds=int(details[1]), epochs=1, verbose=False)
    else:
        model = wide(24 if case == "state" else 5, kopt.Adam(1e-5, state_dtype=details[0]))
        model.fit(x[:96], x[:96, :1], verbose=0)
    print(megabytes("VmHWM"), megabytes("VmHWM") - before)


def measured(*case: str) -> list[int]:
    command = [sys.executable, __file__, "--child", *case]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return [*map(int, done.stdout.split())]


def state() -> None:
    peaks = {dtype: measured("state", dtype)[0] for dtype in ("float32", "bfloat16", "int8")}
    print(f"Peak MB of `fit` with Adam on 100 million weights: {peaks}", flush=True)


def study() -> None:
    fit = measured("fit", "float32")[1]
    for contenders, seeds in (("1", "1"), ("4", "2"), ("4", "8")):
        added = measured("study", contenders, seeds)[1]
        size = f"{contenders} contenders, {seeds} replicates, 21 million weights"
        print(f"{size}: adds {added} MB, {added / fit:.1f} times the {fit} of `fit`", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            child(*sys.argv[2:])
    else:
        print(os.environ.get("KERAS_BACKEND", "tensorflow"))
        for section in sys.argv[1:] or ["state", "study"]:
            {"state": state, "study": study}[section]()
