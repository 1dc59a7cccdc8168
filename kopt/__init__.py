"""Keras 3 optimizers that you can trust. Importing kopt registers them with Keras."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

# Keras takes seconds to import, so the `kopt` command asks for that to wait until it is needed.
if TYPE_CHECKING or not os.environ.pop("KOPT_LAZY_IMPORT", None):
    from . import _api
    from ._api import *  # noqa: F403

    __all__ = [name for name in dir(_api) if not name.startswith("_")]
else:

    def __getattr__(name: str) -> Any:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(importlib.import_module("._api", __name__), name)
