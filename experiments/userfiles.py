"""Loading `file.py:name`, and telling the user's code from libraries."""

import contextlib
import functools
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import KoptError, describe, unknown

_PREFIX = "kopt_user_"
# The files that have been run, the folders added to `sys.path` for them, and the modules beside
# them that the user's own program had imported before.
_files: dict[tuple[Path, bytes], ModuleType] = {}
_added: list[str] = []
_displaced: dict[str, ModuleType] = {}


def is_reference(text: str) -> bool:
    return ".py:" in text.lower() or text.lower().endswith(".py")


def importable_name(module: str) -> str:
    """What the user's own program calls a module that may have been loaded from their file."""
    return module.removeprefix(_PREFIX)


@functools.cache
def _is_installed(file: str) -> bool:
    homes = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(file).is_relative_to(home) for home in homes)


def is_library(name: str) -> bool:
    """Whether the module of this name is installed, and isn't the user's own code."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("kopt", "keras"):
        return True
    file = _file_of(sys.modules.get(top))
    return top != "__main__" and file is not None and _is_installed(file)


def _file_of(module: Any) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _modules_in(folder: Path) -> list[str]:
    """The loaded modules that came from this folder."""
    # A copy, which is made in one go, since another thread may be importing.
    return [
        name
        for name, module in sys.modules.copy().items()
        if (file := _file_of(module))
        and file.startswith(str(folder / name.partition(".")[0]))
        and not (is_library(name) or name in ("__main__", "kopt_launcher"))
    ]


def _unload(name: str) -> ModuleType:
    module = sys.modules.pop(name)
    # Python trusts compiled code if its source has the same size, and the same time to the second.
    with contextlib.suppress(OSError):
        Path(vars(module).get("__cached__") or "").unlink()
    return module


def _run(path: Path) -> dict[str, Any]:
    source = path.read_bytes()
    if (path, source) not in _files:
        if not any(file.parent == path.parent for file, _ in _files):
            _displaced.update({name: _unload(name) for name in _modules_in(path.parent)})
            importlib.invalidate_caches()
        # As for a script, files beside it can be imported.
        if str(path.parent) not in sys.path:
            _added.append(str(path.parent))
            sys.path.append(str(path.parent))
        module = ModuleType(f"{_PREFIX}{path.stem}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        exec(compile(source, path, "exec"), vars(module))
        _files[path, source] = module
    return vars(_files[path, source])


def load(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    if not file.lower().endswith(".py"):
        raise KoptError(f"Say which object of {reference} to use: {reference}:NAME.")
    path = Path(file).resolve()
    if not path.is_file():
        raise KoptError(f"There is no file {file}.")
    try:
        names = _run(path)
    except Exception as error:
        raise KoptError(f"Running {file} failed. {describe(error)}") from error
    if name not in names:
        raise unknown(f"name in {file}:", name, [x for x in names if not x.startswith("_")])
    return names[name]


def loaded_modules() -> list[str]:
    """The user's files, and the modules beside them that they import."""
    files = {
        name: _file_of(x) for name, x in sys.modules.copy().items() if name.startswith(_PREFIX)
    }
    folders = {Path(str(file)).parent for file in files.values()}
    return [*files, *(name for folder in folders for name in _modules_in(folder))]


def forget() -> None:
    """Undo all loading, so that the next runs the files again and rereads whatever they read."""
    for name in loaded_modules():
        _unload(name)
    sys.modules.update(_displaced)
    sys.path[:] = [folder for folder in sys.path if folder not in _added]
    for record in (_files, _added, _displaced):
        record.clear()


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    forget()
    try:
        yield
    finally:
        forget()
