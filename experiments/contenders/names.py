"""The names on offer, without the seconds that importing Keras takes."""

import ast
from importlib import resources

CLASSIC = ("sgd", "momentum", "debiasedmomentum", "adagrad", "rmsprop", "adam")
DEFAULT = (*CLASSIC, "adamw", "muon", "soap", "schedulefreeadamw", "prodigy")
FAVOURITES = ("adamw", "muon", "soap", "schedulefreeadamw", "shampoo", "adam", "prodigy", "rmsprop")
SCHEDULES = (
    *("warmup-cosine", "warmup-linear", "warmup-stable-decay"),
    *("cosine", "exponential", "step", "constant"),
)


def summaries() -> dict[str, str]:
    """The first line of each optimizer's docstring, read from its source."""
    found = {}
    for node in _parsed("_api").body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("algorithms."):
            exported = {alias.name for alias in node.names}
            for x in _parsed(str(node.module)).body:
                if isinstance(x, ast.ClassDef) and x.name in exported:
                    found[x.name.lower()] = str(ast.get_docstring(x)).splitlines()[0]
    return dict(sorted(found.items()))


def _parsed(module: str) -> ast.Module:
    file = resources.files("kopt") / f"{module.replace('.', '/')}.py"
    return ast.parse(file.read_text("utf-8"))
