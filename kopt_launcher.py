"""The `kopt` command's entry point.

`import kopt` imports Keras and its backend, so that saved models load. That takes seconds, which
`kopt --help`, `kopt ui` and `kopt report` shouldn't pay. So the command puts off running the
package's `__init__` until one of its names is asked for.
"""

import importlib.util
import sys
from typing import Any


def main() -> None:
    spec = importlib.util.find_spec("kopt")
    assert spec is not None and spec.loader is not None
    package, loader = importlib.util.module_from_spec(spec), spec.loader

    def load_then_get(name: str) -> Any:
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = load_then_get
    sys.modules["kopt"] = package
    importlib.import_module("kopt.experiments.cli").main()
