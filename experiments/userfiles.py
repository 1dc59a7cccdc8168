"""Loading `file.py:name`."""

import functools
import sys
from pathlib import Path
from typing import Any

from .errors import KoptError, describe, unknown


def is_reference(text: str) -> bool:
    return ".py:" in text.lower() or text.lower().endswith(".py")


@functools.cache
def _run(path: Path, version: bytes) -> dict[str, Any]:
    # As for a script, files beside it can be imported.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = type(sys)(f"kopt_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(version, path, "exec"), vars(module))
    return vars(module)


def load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.lower().endswith(".py"):
        raise KoptError(f"Say which object of {reference} to use: {reference}:NAME.")
    path = Path(file).resolve()
    if not path.is_file():
        raise KoptError(f"There is no file {file}.")
    try:
        names = _run(path, path.read_bytes())
    except Exception as error:
        raise KoptError(f"Running {file} failed. {describe(error)}") from error
    if name not in names:
        raise unknown(f"name in {file}:", name, [x for x in names if not x.startswith("_")])
    return names[name]


def loaded_modules() -> list[str]:
    """The user's files, and the modules beside them that they import."""
    files = [
        Path(str(m.__file__)) for name, m in sys.modules.items() if name.startswith("kopt_user_")
    ]
    folders = {file.parent for file in files}
    return [
        name
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and Path(file).parent in folders
        and name != "__main__"
    ]
