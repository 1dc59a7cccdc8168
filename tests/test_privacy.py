"""No module uses the private members of a module of the library, not even by inheritance."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    file.relative_to(ROOT).as_posix(): file.read_text()
    for top in ("kopt", "experiments", "benchmarks", "docs", "tools")
    for file in (ROOT / top).rglob("*.py")
}
# Two of these names are also Keras's own, on its variables and its metrics.
PRIVATE = re.compile(r"_(?!value$|direction$)[A-Za-z]\w*")


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def own_members(tree):
    """The private names that some code defines, or uses on `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_self(node.value):
            names.add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return set(filter(PRIVATE.fullmatch, names))


def foreign_members(tree):
    """The private names that some code imports from kopt, or uses on another object."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("kopt")):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|set|has)attr", ast.unparse(node.func)
        ):
            names.add(str(getattr(node.args[1], "value", "")))
    return set(filter(PRIVATE.fullmatch, names))


def trespasses(sources):
    trees = {file: ast.parse(text) for file, text in sources.items()}
    library = {file: own_members(tree) for file, tree in trees.items() if file.startswith("kopt/")}
    classes = [
        (file, node)
        for file, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    in_library = {node.name: (file, node) for file, node in classes if file in library}

    def ancestors(node):
        for base in map(ast.unparse, node.bases):
            if not base.startswith("keras.") and (found := in_library.get(base.split(".")[-1])):
                yield found
                yield from ancestors(found[1])

    found = set()
    for file, tree in trees.items():
        others = set().union(*(names for home, names in library.items() if home != file))
        found |= {(file, x) for x in foreign_members(tree) & others - library.get(file, set())}
    for file, node in classes:
        for home, ancestor in ancestors(node):
            if home != file:
                found |= {(file, x) for x in own_members(node) & own_members(ancestor)}
    return found


def test_no_module_reaches_into_one_of_the_library():
    assert trespasses(SOURCES) == set()


@pytest.mark.parametrize("file", ["kopt/testing/new.py", "experiments/new.py"])
@pytest.mark.parametrize(
    "code",
    [
        "optimizer._is_wrapped",
        "getattr(optimizer, '_is_wrapped', False)",
        "from kopt.optimizer import _document",
        "class Mine(kopt.Adam):\n def _begin_step(self): pass",
        "class Mine(AveragedWeights):\n def swap(self): self._training = False",
    ],
)
def test_each_way_of_reaching_in_is_noticed(file, code):
    library = {name: text for name, text in SOURCES.items() if name.startswith("kopt/")}
    assert [name for name, _ in trespasses(library | {file: code})] == [file]
