import contextlib
from typing import Any

import torch

from .base import Backend, Function, Tensor, map_tree


def _apart_from_variables(x: Tensor) -> Tensor:
    """PyTorch assigns by overwriting, so new state must not be a view of a live variable."""
    is_live = isinstance(x, torch.nn.Parameter) or isinstance(x._base, torch.nn.Parameter)
    return x.clone() if is_live else x


class Torch(Backend):
    def in_place(self, function: Function, fuse: bool = True) -> Function:
        return super().in_place(lambda *args: map_tree(_apart_from_variables, function(*args)))

    def unrecorded(self, method: Function) -> Function:
        return torch.no_grad()(method)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return torch.no_grad()


BACKEND = Torch()
