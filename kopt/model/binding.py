"""An optimizer's link to its model, and what it has resolved through that."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import keras

from ..backend import Variable
from ..backend.keras_internals import identity, take_state_back
from . import dataflow, depth, layers, selection
from .roles import OTHER, ROLES, Role, as_declared, cannot_tell, long_axes, without_model
from .selection import Pattern, path_of


class Resolved(TypedDict):
    """What a `Binding` has found, as JSON. Variables are given by their positions."""

    roles: list[list[Any]]
    depths: list[int]
    selected: dict[str, list[Any]]


class Binding:
    """Finds the variables' roles, depths and names in a model, which it doesn't keep alive.

    Attributes:
        model: Gives the model, if there is one.
        example: Gives a batch of inputs, in case the model's own input spec isn't enough.
        is_frozen: Whether answers are kept, so that a built optimizer's can't change.
    """

    def __init__(self) -> None:
        self.model: Callable[[], keras.Model | None] = lambda: None
        self.example: dataflow.Example = None
        self.is_frozen = False
        self._roles: dict[int, Role] = {}
        self._depths: dict[int, int] = {}
        self._selected: dict[str, tuple[tuple[Pattern, ...], set[int]]] = {}

    def bind(self, model: keras.Model, inputs: Any = None) -> None:
        self.model = weakref.ref(model)
        if inputs is not None:
            self.example = lambda: inputs

    def roles(self, variables: Sequence[Variable]) -> list[Role]:
        known = self._roles if self.is_frozen else {}
        if new := [v for v in variables if identity(v) not in known]:
            roles = _find_roles(new, self.model(), self.example)
            known |= zip(map(identity, new), roles, strict=True)
        return [known[identity(v)] for v in variables]

    def take_state_back(self) -> None:
        """Make a running `fit` see what is assigned to the optimizer's variables next."""
        take_state_back(self.model())

    def addresses(self, variables: Sequence[Variable]) -> list[str]:
        """Their places in the model. Empty unless all have one."""
        members = {} if (model := self.model()) is None else layers.members(model)
        found = [members[key].address for key in map(identity, variables) if key in members]
        return found if len(found) == len(variables) else []

    def frozen_paths(self) -> set[str]:
        model = self.model()
        return set() if model is None else {*map(path_of, model.non_trainable_weights)}

    def trainable(self) -> list[Variable]:
        if (model := self.model()) is None:
            raise ValueError("First compile a model with this optimizer, or call `bind(model)`.")
        return model.trainable_variables

    def depths(self, variables: Sequence[Variable], blocks: Sequence[str]) -> list[int]:
        """For each variable, how many blocks lie between it and the model's outputs."""
        known = self._depths if self.is_frozen else {}
        if any(identity(v) not in known for v in variables):
            found = depth.depths(self.model(), self.example, blocks)
            known |= {identity(v): found.get(identity(v), 0) for v in variables} | known
        return [known[identity(v)] for v in variables]

    def tables(self, variables: Sequence[Variable]) -> list[bool]:
        """For each variable, whether its rows are looked up."""
        looked_up: set[int] = set()
        if (model := self.model()) is not None:
            # Then the names and `set_role` are all there is to go by.
            with contextlib.suppress(dataflow.TraceError):
                looked_up = dataflow.follow(model, self.example).tables
        return [
            v.name == "embeddings"
            or identity(v) in looked_up
            or as_declared(v, OTHER).kind == "embedding"
            for v in variables
        ]

    def with_role(self, role: str, variables: Sequence[Variable]) -> set[int]:
        """The positions of the variables that have this role."""
        roles = self.roles(variables)
        for variable, found in zip(variables, roles, strict=True):
            if found.kind is None and not (found.is_kernel and role in ("vector", "embedding")):
                raise cannot_tell(variable, found, "the role")
        return {i for i, found in enumerate(roles) if found.kind == ROLES[role]}

    def select(
        self, argument: str, patterns: tuple[Pattern, ...], variables: Sequence[Variable]
    ) -> set[int]:
        """The positions of the variables that an argument's patterns name."""
        known = self._selected if self.is_frozen else {}
        if argument not in known or known[argument][0] != patterns:
            model = self.model() if patterns else None
            members = {} if model is None else layers.members(model)
            everything = {
                identity(v): v for v in (*variables, *(x.variable for x in members.values()))
            }
            names = [
                [path_of(v), *(members[k].names if k in members else ())]
                for k, v in everything.items()
            ]
            keys = list(everything)
            found = selection.select(argument, patterns, names, is_whole_model=bool(members))
            known[argument] = patterns, {keys[position] for position in found}
        return {i for i, v in enumerate(variables) if identity(v) in known[argument][1]}

    def export(self, variables: Sequence[Variable]) -> Resolved:
        keys = [identity(v) for v in variables]
        roles = [self._roles[key] for key in keys if key in self._roles]
        selected = {
            argument: [list(patterns), [i for i, key in enumerate(keys) if key in found]]
            for argument, (patterns, found) in self._selected.items()
        }
        whole = roles if len(roles) == len(keys) else []
        depths = [self._depths[key] for key in keys] if self._depths.keys() >= {*keys} else []
        roles_as_lists = [[x.kind, x.input_axes, x.batch_axes] for x in whole]
        return {"roles": roles_as_lists, "depths": depths, "selected": selected}

    def freeze(
        self, saved: Resolved | None = None, variables: dict[int, Variable] | None = None
    ) -> None:
        """Keep all answers from now on. Start from those `saved` for these positions, if any."""
        self.is_frozen, self._roles, self._depths, self._selected = True, {}, {}, {}
        if not (saved and variables):
            return
        keys = {position: identity(v) for position, v in variables.items()}
        for position, (kind, inputs, batch) in enumerate(saved["roles"]):
            if position in keys:
                inputs = None if inputs is None else tuple(inputs)
                self._roles[keys[position]] = Role(kind, inputs, tuple(batch))
        self._depths = {keys[p]: x for p, x in enumerate(saved.get("depths", ())) if p in keys}
        for argument, (patterns, positions) in saved["selected"].items():
            self._selected[argument] = tuple(patterns), {keys[p] for p in positions if p in keys}


def _find_roles(
    variables: Sequence[Variable], model: keras.Model | None, example: dataflow.Example
) -> list[Role]:
    members = {} if model is None else layers.members(model)
    declared = {key: as_declared(x.variable, x.role) for key, x in members.items()}
    is_open = any(declared[key].kind is None for key in map(identity, variables) if key in declared)
    flow, trace_error = dataflow.Flow(), ""
    # If the model can't be traced, a user who names some output layers has named them all.
    outputs_are_known = any(x.kind == "output" for x in declared.values())
    if is_open:
        try:
            flow, outputs_are_known = dataflow.follow(model, example), True
        except dataflow.TraceError as error:
            trace_error = str(error)
    # A quantized layer multiplies by LoRA's two matrices in turn, and any other by their product.
    heads = {id(members[key].layer) for key in flow.last}
    adapters = {key: x.layer for key, x in members.items() if x.variable.name.startswith("lora_")}
    last = flow.last | {key for key, layer in adapters.items() if id(layer) in heads}
    roles = []
    for variable in variables:
        key = identity(variable)
        role = declared.get(key) or as_declared(variable, without_model(variable))
        if role.kind is None and outputs_are_known:
            if role.is_kernel or key in flow.kernels:
                role = Role("output" if key in last else "hidden", role.input_axes, role.batch_axes)
            elif key in flow.used:
                is_table = len(long_axes(variable)) == 2
                role = Role("embedding", role.input_axes) if is_table else OTHER
        roles.append(role if role.kind else replace(role, trace_error=trace_error))
    return roles
