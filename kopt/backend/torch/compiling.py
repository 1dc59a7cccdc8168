"""Stepping variables by a kernel that PyTorch's compiler has fused into a few loops."""

import functools
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ..base import Function, Tensors, map_tree
from ..keras_internals import native_value
from .replay import Job


class Compiled:
    """What `Stepping.compile` returns."""

    def __init__(self, kernel: Function, weights: str, row: int, otherwise: Function) -> None:
        self._pure_step, self._weights, self._row, self._otherwise = kernel, weights, row, otherwise
        self._programs: dict[Hashable, Function] = {}
        self._integer = functools.cache(functools.partial(torch.tensor, dtype=torch.int32))
        self._has_failed = False

    def __call__(self, jobs: list[Job], common: dict[str, Any]) -> None:
        common = map_tree(torch.detach, common)
        self._otherwise([job for job in jobs if not self._step(job, common)], common)

    def _step(self, job: Job, common: dict[str, Any]) -> bool:
        """False if it has left the variable as it was."""
        weight, state, given = job
        w = native_value(weight)
        variables = {name: native_value(x) for name, x in state.items()} | {self._weights: w}
        if self._has_failed or not all(x.is_contiguous() for x in variables.values()):
            return False

        def in_rows(x: Any) -> torch.Tensor:
            if isinstance(x, int):
                return self._integer(x, device=w.device)
            return x.detach().reshape(w.numel() // self._row, -1) if x.ndim else x.detach()

        arguments = map_tree(in_rows, variables), map_tree(in_rows, given), common
        key = tuple((name, x.dtype) for name, x in arguments[1].items())
        if key in self._programs:
            self._programs[key](*arguments)
            return True
        try:
            self._programs[key] = self._compile(*arguments)
            self._programs[key](*arguments)
        except Exception as error:
            self._has_failed, cause = True, str(error).strip().partition("\n")[0]
            message = f"PyTorch can't compile the step, so `state_dtype` will be slow. {cause}"
            warnings.warn(message, stacklevel=1)
        return not self._has_failed

    def _compile(self, old: Tensors, given: Tensors, common: dict[str, Any]) -> Function:
        """For any number of rows."""
        # Imported here, since that takes seconds.
        from torch import _dynamo
        from torch.fx.experimental import _config
        from torch.fx.experimental.proxy_tensor import make_fx

        def in_place(old: Tensors, given: Tensors, common: dict[str, Any]) -> None:
            for name, x in self._pure_step(old, given, common).items():
                old[name].copy_(x)

        def example(x: torch.Tensor) -> torch.Tensor:
            # A single row would be taken for a fixed length.
            return x.new_empty((2, x.shape[1])) if x.ndim else x

        # Traced first, since `torch.compile` is slow on Keras, and limits its tries per function.
        trace = make_fx(in_place, tracing_mode="symbolic", _allow_non_fake_inputs=True)
        with _config.patch(use_duck_shape=False):
            graph = trace(map_tree(example, old), map_tree(example, given), common)
        for x in (*old.values(), *given.values()):
            if x.ndim:
                _dynamo.maybe_mark_dynamic(x, 0)
        # With its own threshold, the compiler would store whole tensors in between.
        return torch.compile(graph, fullgraph=True, options={"realize_opcount_threshold": 200})
