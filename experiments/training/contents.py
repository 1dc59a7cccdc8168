"""A hash of an object and of all that it can reach: attributes, code, globals and closures.

A library's code counts by its name and its file. The hash is None where something can't be seen
into. It may differ between objects that act alike, but then a trial merely runs again.
"""

import copyreg
import dis
import functools
import hashlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt.backend.keras_models import attributes_of

from ..problems.splits import hash_arrays
from ..userfiles import is_library

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), np.dtype)
# Code that uses one of these names may read what no object holds.
_OUTSIDE_WORLD = {"open", "read_text", "read_bytes", "environ", "getenv", "exec", "globals"}
_OUTSIDE_WORLD |= {"load", "loadtxt", "fromfile", "read_csv", "read_parquet"}
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__"}
_CLASS_BOOKKEEPING |= {"__slotnames__", "__annotations__", "_abc_impl", "__signature__"}


class _OpaqueError(Exception):
    pass


def unnumbered(name: str) -> str:
    """Keras numbers a name by how many of its kind the process has made."""
    return re.sub(r"_\d+(?=/|$)", "", name)


@functools.cache
def _of_library(name: str) -> str:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    source = Path(file).read_bytes() if file.endswith(".py") else b""
    version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", "")
    return f"{name} {version} {hashlib.sha256(source).hexdigest()}"


def _names(code: CodeType, operations: tuple[str, ...] = ("",)) -> set[str]:
    """Those that it and the functions inside it use, in operations whose names start so."""
    named = (x for x in dis.get_instructions(code) if x.opcode in dis.hasname)
    inner = (_names(x, operations) for x in code.co_consts if isinstance(x, CodeType))
    return {x.argval for x in named if x.opname.startswith(operations)}.union(*inner)


class _Walk:
    def __init__(self, known: Iterable[Any], optimizers: Iterable[Any] | None) -> None:
        self.hasher = hashlib.sha256()
        # It keeps each object alive, so that no two have the same `id`.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._known = {id(x) for v in known for x in (v, v.value)}
        self._optimizers = None if optimizers is None else set(map(id, optimizers))

    def add(self, x: Any) -> None:
        if isinstance(x, _PLAIN):
            self.hasher.update(f"{x!r};".encode())
        elif id(x) in self._seen:
            self.hasher.update(b"seen %d;" % self._seen[id(x)][0])
        else:
            # Whether equal tuples are one object is up to Python's compiler.
            if not isinstance(x, tuple | frozenset):
                self._seen[id(x)] = len(self._seen), x
            parts = self._parts(x)
            self.hasher.update(b"%d parts;" % len(parts))
            for part in parts:
                self.add(part)

    def _parts(self, x: Any) -> Sequence[Any]:
        if isinstance(x, keras.Variable):
            value = None if id(x) in self._known else x.numpy()
            return [x.shape, x.dtype, x.trainable, x.constraint, x.regularizer, value]
        if isinstance(x, keras.KerasTensor):
            return [x.shape, x.dtype]
        if isinstance(x, np.ndarray | np.generic) or ops.is_tensor(x):
            return [] if id(x) in self._known else [hash_arrays([ops.convert_to_numpy(x)])]
        if isinstance(x, keras.optimizers.Optimizer):
            if self._optimizers is not None and id(x) not in self._optimizers:
                return ["the contender"]
            return [type(x), _without_numbers(x.get_config()), x.variables]
        if isinstance(x, keras.Operation | keras.Metric | keras.Loss | keras.random.SeedGenerator):
            return [type(x), _without_numbers(attributes_of(x))]
        if isinstance(x, type | ModuleType | FunctionType | CodeType):
            return _of_code(x)
        return _of_data(x)


def _without_numbers(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    def plain(name: str, x: Any) -> Any:
        if name == "output_names" and x:
            return [*map(unnumbered, x)]
        return unnumbered(x) if name in ("name", "output_name") and x else x

    return [(name, plain(name, x)) for name, x in sorted(attributes.items())]


def _of_code(x: Any) -> Sequence[Any]:
    if isinstance(x, CodeType):
        return [x.co_code, x.co_consts, x.co_names, x.co_exceptiontable]
    if isinstance(x, ModuleType):
        if not is_library(x.__name__):
            raise _OpaqueError
        return [_of_library(x.__name__)]
    if isinstance(x, type):
        if is_library(x.__module__):
            return [_of_library(x.__module__), x.__qualname__]
        own = {name: value for name, value in vars(x).items() if name not in _CLASS_BOOKKEEPING}
        return [x.__name__, x.__bases__, own]
    cells = [cell.cell_contents for cell in x.__closure__ or ()]
    if is_library(home := x.__globals__.get("__name__", "")):
        return [_of_library(home), x.__code__.co_qualname, cells]
    names = sorted(_names(x.__code__))
    if _OUTSIDE_WORLD.intersection(names):
        raise _OpaqueError
    read = _names(x.__code__, ("LOAD_GLOBAL", "LOAD_NAME")) & x.__globals__.keys()
    scope = {name: x.__globals__[name] for name in read}
    for name in _names(x.__code__, ("IMPORT_NAME",)):
        if name not in sys.modules:
            raise _OpaqueError
        scope[name] = sys.modules[name]
    return [x.__code__, x.__defaults__, x.__kwdefaults__, cells, _read_from(scope, names, ())]


def _read_from(scope: Mapping[str, Any], names: list[str], within: tuple[Any, ...]) -> list[Any]:
    """The values of these names, also inside the user's modules among them."""
    found = []
    for name in filter(scope.__contains__, names):
        x = scope[name]
        if isinstance(x, ModuleType) and not is_library(x.__name__):
            x = None if x in within else _read_from(vars(x), names, (*within, x))
        found.append((name, x))
    return found


def _of_data(x: Any) -> Sequence[Any]:
    is_container = is_library(type(x).__module__)
    if is_container and isinstance(x, Mapping):
        return [part for pair in x.items() for part in pair]
    if is_container and isinstance(x, Sequence):
        return [*x]
    if isinstance(x, set | frozenset):
        return sorted(map(_known_hash, x))
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, property):
        return [x.fget, x.fset]
    if isinstance(x, functools.cached_property):
        return [x.func]
    if isinstance(x, logging.Logger):
        return []
    if hasattr(x, "__wrapped__"):
        return [type(x), x.__wrapped__]
    # What `pickle` would store. It refuses what holds more than it shows, such as an open file.
    reduce = copyreg.dispatch_table.get(type(x))
    reduced = reduce(x) if reduce else x.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [type(x), reduced]
    return [[*part] if isinstance(part, Iterator) else part for part in reduced]


def _known_hash(x: Any, known: Iterable[Any] = (), optimizers: Iterable[Any] | None = None) -> str:
    walk = _Walk(known, optimizers)
    walk.add(x)
    return walk.hasher.hexdigest()


def of(x: Any, known: Iterable[Any] = (), optimizers: Iterable[Any] | None = None) -> str | None:
    """The hash.

    Args:
        known: Variables whose values are left out.
        optimizers: If given, all others are left out.
    """
    try:
        return _known_hash(x, known, optimizers)
    except Exception:
        return None
