"""Stepping many variables by a recording of their kernel, in pieces that stay in the cache."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from ..base import Function, Variable, map_tree
from ..keras_internals import native_value
from .program import Program
from .recording import Recorder, UnrecordableError

# Weights in a piece. On a GPU, the limit only bounds the memory of intermediate results.
_PIECE_ON_CPU, _PIECE_ELSEWHERE = 2**18, 2**24
_GRADIENT = "_gradient"
Job = tuple[Variable, dict[str, Variable], dict[str, Any]]
Tensors = dict[str, list[torch.Tensor]]


class Replay:
    """What `Stepping.replay` returns. `as_written` runs a kernel that can't be recorded."""

    def __init__(
        self, kernel: Function, as_written: Function, weights: str, scalars: set[str], by_rows: bool
    ) -> None:
        self._pure_step, self._as_written, self._weights = kernel, as_written, weights
        self._scalars, self._by_rows = sorted(scalars), by_rows
        self._programs: dict[Hashable, list[Program]] = defaultdict(list)
        self._is_recordable = self._fits_any_shape = True

    def __call__(self, jobs: list[Job], common: dict[str, Any]) -> None:
        batches = defaultdict(list)
        for job in jobs:
            _, state, given = job
            g, active = given.get("g"), given.get("active")
            key: tuple[Any, ...] = (
                None if g is None else g.dtype,
                given["missed"],
                given.get("depth"),
                None if active is None else bool(active),
            )
            if self._scalars:
                key += tuple(native_value(state[name]).item() for name in self._scalars)
            batches[key].append(job)
        for batch in batches.values():
            self._step(batch, common)

    def _step(self, batch: list[Job], common: dict[str, Any]) -> None:
        """These variables have the same scalars."""
        _, state, given = batch[0]
        weights = [native_value(job[0]) for job in batch]
        tensors = {self._weights: weights}
        for name in state.keys() - self._scalars:
            tensors[name] = [native_value(job[1][name]) for job in batch]
        if "g" in given:
            pairs = zip((job[2]["g"] for job in batch), weights, strict=True)
            # The weights may be their own gradient, and are overwritten on the way.
            tensors[_GRADIENT] = [
                g.clone() if g.data_ptr() == w.data_ptr() else g for g, w in pairs
            ]
        scalars = {
            "old": {name: native_value(state[name]) for name in self._scalars},
            "given": {name: x for name, x in given.items() if name != "g"},
            "common": common,
        }
        values: list[Any] = []
        map_tree(lambda x: values.append(_on_host(x)), scalars)
        kind = (*given, tensors.get(_GRADIENT, weights)[0].dtype)
        try:
            ready = self._prepare(list(self._pieces(tensors)), kind, scalars, values)
        except UnrecordableError:
            self._is_recordable = False
            for weight, state, given in batch:
                inputs = {name: _as_tensor(x, weights[0]) for name, x in given.items()}
                old = state | {self._weights: native_value(weight)}
                old[self._weights].copy_(self._as_written(old, inputs, common)[self._weights])
            return
        for program, slots, piece in ready:
            program.run(slots, piece)
        for name, slot in program.scalar_outputs.items():
            for job in batch:
                native_value(job[1][name]).fill_(slots[slot].item())

    def _pieces(self, tensors: Tensors) -> Iterator[Tensors]:
        """Runs of small variables, and some rows at a time of a large one."""
        weights = tensors[self._weights]
        limit = _PIECE_ON_CPU if weights[0].is_cpu else _PIECE_ELSEWHERE
        start = total = 0
        for end, w in enumerate(weights):
            size = w.numel()
            if total and total + size > limit:
                yield {name: x[start:end] for name, x in tensors.items()}
                start, total = end, 0
            if size > limit and self._by_rows:
                rows = math.ceil(len(w) / math.ceil(2 * size / limit))
                for parts in zip(*(x[end].split(rows) for x in tensors.values()), strict=True):
                    yield {name: [part] for name, part in zip(tensors, parts, strict=True)}
                start = end + 1
            else:
                total += size
        if total:
            yield {name: x[start:] for name, x in tensors.items()}

    def _prepare(
        self, pieces: list[Tensors], kind: Hashable, scalars: dict[str, Any], values: list[Any]
    ) -> list[tuple[Program, list[Any], Tensors]]:
        """For each piece its program, and that program's slots. Nothing is changed yet."""
        if not self._is_recordable:
            raise UnrecordableError
        if self._fits_any_shape:
            program, slots = self._find(kind, pieces[0], scalars, values)
            if program.is_pointwise:
                return [(program, slots, piece) for piece in pieces]
            self._fits_any_shape = False
        found, ready = {}, []
        for piece in pieces:
            for i, w in enumerate(piece[self._weights]):
                one = {name: x[i : i + 1] for name, x in piece.items()}
                if w.shape not in found:
                    found[w.shape] = self._find((kind, w.shape), one, scalars, values)
                ready.append((*found[w.shape], one))
        return ready

    def _find(
        self, key: Hashable, piece: Tensors, scalars: dict[str, Any], values: list[Any]
    ) -> tuple[Program, list[Any]]:
        programs = self._programs[key]
        for program in programs:
            if (slots := program.prepare(values)) is not None:
                return program, slots
        # The latest comes first, since the first steps often take other branches.
        programs.insert(0, self._record({name: x[0] for name, x in piece.items()}, scalars))
        if (slots := programs[0].prepare(values)) is None:
            raise UnrecordableError
        return programs[0], slots

    def _record(self, tensors: dict[str, torch.Tensor], scalars: dict[str, Any]) -> Program:
        """The kernel's own result is dropped, so that every step rounds the same way."""
        like, recorder = tensors[self._weights], Recorder()

        def take(x: Any) -> torch.Tensor:
            tensor = _as_tensor(x, like).clone()
            recorder.take_scalar(tensor, _on_host(x))
            return tensor

        inputs = map_tree(take, scalars)
        old, given = inputs["old"], inputs["given"]
        for name, x in tensors.items():
            own = x.detach()
            recorder.take_tensor(name, own)
            if name == _GRADIENT:
                given["g"] = own
            else:
                old[name] = own
        with recorder:
            new = self._pure_step(old, given, inputs["common"])
        for name, x in new.items():
            recorder.give(name, x, is_scalar=name in self._scalars)
        recorder.program.finish()
        return recorder.program


def _on_host(x: Any) -> Any:
    return x.numpy(force=True).copy()[()] if isinstance(x, torch.Tensor) else np.int32(x)


def _as_tensor(x: Any, like: torch.Tensor) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    return torch.tensor(x, dtype=torch.int32, device=like.device)
