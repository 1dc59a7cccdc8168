"""Building, resetting, saving and loading an optimizer's state."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from ..backend import Variable, dtype_of, stepping
from ..backend import keras_internals as internals
from ..engine.averages import AVERAGE
from ..engine.buckets import Traits
from ..engine.memory import SUM, Layout, Memory
from ..engine.step import Engine
from ..model import adapters, selection
from ..model.binding import Binding, Resolved
from ..rules import decayed
from ..settings.rate import Rate
from ..settings.values import Settings
from . import saving
from .saving import Arrays, MisfitError


class OptimizerState:
    """Owns an optimizer's engine, and with it the variables.

    Attributes:
        engine: It exists once the optimizer is built.
        excluded: Variables that don't decay, until `build` turns them into patterns.
    """

    engine: Engine

    def __init__(
        self, optimizer: keras.Optimizer, settings: Settings, rate: Rate, binding: Binding
    ) -> None:
        self._settings, self._rate, self._binding = settings, rate, binding
        self._optimizer, self._calls = optimizer, internals.call_counter(optimizer)
        self.excluded: list[Variable] = []
        self._first_rate = self._layout_error = ""
        # What was loaded before `build`, and the progress to go back to if that doesn't fit.
        self._loaded: Arrays = {}
        self._progress_before_loading: Arrays = {}
        # LoRA's saved matrices. None once the model's are known to be alive.
        self._adapters: Arrays | None = {}
        self._is_in_load_model = False

    @property
    def is_waiting(self) -> bool:
        """Whether loaded state waits for `build`."""
        return bool(self._loaded)

    def build(self, variables: list[Variable]) -> None:
        for v in variables:
            if dtype_of(v) not in ("float16", "bfloat16", "float32", "float64"):
                name = selection.path_of(v)
                raise ValueError(
                    f"kopt trains real, floating-point weights, but {name} is {dtype_of(v)}."
                )
        patterns = selection.patterns_for(self.excluded, variables)
        self._settings.extend("exclude_from_weight_decay", patterns)
        self._binding.freeze()
        try:
            # Keras builds before it loads, and the file may have the roles that are missing now.
            layout = self._find_layout(variables, internals.is_loading() or bool(self._loaded))
        except ValueError:
            self._binding.is_frozen = False
            raise
        self.excluded.clear()
        self._is_in_load_model = internals.is_loading()
        loaded, self._loaded = self._loaded, {}
        with stepping.eagerly():
            self._create_engine(layout)
            self._first_rate = self._first_rate or self._rate.describe()
            try:
                if loaded:
                    self._restore(loaded)
            except MisfitError as reason:
                self._warn_of_fresh_start(reason)
                self._set_progress(self._progress_before_loading)
        self.revive_adapters(is_final=False)

    def revive_adapters(self, is_final: bool = True) -> None:
        """Keras may load a layer after the optimizer, so this runs once more before training."""
        if self._adapters is not None and self._optimizer.built and not internals.is_stateless():
            with stepping.eagerly():
                adapters.revive(self._binding.model(), self.engine.memory.weights, self._adapters)
            self._adapters = None if is_final else self._adapters

    def begin_step(self) -> None:
        """From the first step on, whatever that step is compiled for is fixed."""
        if self._layout_error:
            raise ValueError(self._layout_error)
        self._settings.reach("step")

    def preview(self, variables: list[Variable]) -> Memory:
        """The state that `build` would create."""
        with stepping.eagerly():
            return self._new_engine(self._find_layout(variables, defer_errors=False)).memory

    def _find_layout(self, variables: list[Variable], defer_errors: bool) -> Layout:
        """With `defer_errors`, an error gives a plain layout, and the first step raises it."""
        settings, binding = self._settings, self._binding
        self._layout_error, rule = "", self._optimizer.as_rule()
        try:
            name = "exclude_from_weight_decay"
            excluded = binding.select(name, settings.values[name], variables)
            members = [self._members(place, variables) for place in range(len(settings.groups))]
            memberships = [
                tuple(place for place, own in enumerate(members) if i in own)
                for i in range(len(variables))
            ]
            plans = rule.plan(variables)
            settings.form_cohorts(memberships)
            depths = []
            if settings.is_on_anywhere("layer_decay"):
                depths = binding.depths(variables, settings.values["layer_decay_blocks"])
        except ValueError as error:
            if not defer_errors:
                raise
            self._layout_error = str(error)
            return Layout(variables, [Traits()] * len(variables), [])
        lazy = binding.tables(variables) if rule.lazy else [False] * len(variables)
        decays = [i not in excluded for i in range(len(variables))]
        return Layout(variables, list(map(Traits, plans, decays, lazy, memberships)), depths)

    def _members(self, place: int, variables: list[Variable]) -> set[int]:
        """The positions of the variables in one of the groups."""
        group, found = self._settings.groups[place], set(range(len(variables)))
        if group.patterns:
            found &= self._binding.select(f"groups[{place}]", group.patterns, variables)
        return found & self._binding.with_role(group.role, variables) if group.role else found

    def _new_engine(self, layout: Layout) -> Engine:
        rule = replace(decayed(self._optimizer.as_rule()), stackable=self._optimizer.stackable)
        return Engine(rule, self._settings, layout, self._calls)

    def _create_engine(self, layout: Layout) -> None:
        optimizer = self._optimizer
        if optimizer.built:
            internals.untrack(optimizer, self.engine.memory.variables)
        self._settings.reach("build")
        with stepping.eagerly(), keras.name_scope(optimizer.name, caller=optimizer):
            self.engine = self._new_engine(layout)
            memory = self.engine.memory
            extras = [[x.get(name) for x in memory.extras] for name in (AVERAGE, SUM)]
            internals.record_build(optimizer, memory.weights, memory.variables, *extras)
            self._rate.widen(memory.dtype)
        self._settings.on_change = memory.refresh_numbers

    def reset(self) -> None:
        self._calls.assign(0)
        self._loaded, self._first_rate = {}, self._rate.describe()
        if self._optimizer.built:
            self.engine.memory.reset()

    def export(self) -> Arrays:
        first_rate = self._first_rate or self._rate.describe()
        about = {"algorithm": self._optimizer.algorithm_name, "first_rate": first_rate}
        memory = self.engine.memory if self._optimizer.built and not self._layout_error else None
        return (self._loaded or saving.export(about, memory, self._binding)) | self._progress()

    def load(self, store: Any) -> None:
        self._adapters = {}
        self._load(store)
        if self._is_in_load_model:
            self._is_in_load_model = False
            adapters.restore_alphas(
                self._binding.model(), self.engine.memory.weights, self._adapters
            )
        self.revive_adapters(is_final=False)

    def _load(self, store: Any) -> None:
        try:
            if not (arrays := saving.read(store, self._optimizer.algorithm_name)):
                return
            self._adapters = {k: x for k, x in arrays.items() if k.startswith(adapters.PREFIX)}
            if self._optimizer.built:
                self._restore(arrays)
            else:
                self._refuse_other_training(arrays)
                self._loaded, self._progress_before_loading = arrays, self._progress()
        except MisfitError as reason:
            return self._warn_of_fresh_start(reason)
        self._first_rate = saving.header_of(arrays)["first_rate"]
        self._set_progress(arrays)

    def _refuse_other_training(self, arrays: Arrays) -> None:
        """An unbuilt optimizer may be meant for fine-tuning, which old progress would spoil."""
        advice = "To resume anyway, `build` the optimizer first"
        last_rate = repr(float(arrays.get("learning_rate", -1)))
        if self._rate.describe() not in (saving.header_of(arrays)["first_rate"], last_rate):
            raise MisfitError(f"it was trained at another learning rate. {advice}")
        if self._rate.has_ended(int(arrays["calls"]) // self._settings.batches_per_update):
            raise MisfitError(f"its schedule had ended. {advice}")

    def _restore(self, arrays: Arrays) -> None:
        """Restore all of the state, with the roles that it was trained with, or none of it."""
        weights = self.engine.memory.weights
        if not saving.header_of(arrays)["variables"]:
            return  # It was saved before `build`.
        paired = saving.pair_up(arrays, weights, self._binding)
        if len(sources := [x for x in paired if x is not None]) < len(paired):
            return self._restore_some(arrays, paired)
        own = self._binding.export(weights)
        try:
            self._lay_out_as(saving.resolved(arrays, self._settings), sources)
            saving.restore(self.engine.memory, arrays, sources, self.engine.rule.squared_state)
        except MisfitError:
            self._lay_out_as(own, range(len(weights)))
            raise

    def _restore_some(self, arrays: Arrays, paired: list[int | None]) -> None:
        """The variables that the file lacks start as if they had missed every update so far."""
        memory = self.engine.memory
        new = [w for w, source in zip(memory.weights, paired, strict=True) if source is None]
        reason = f"it lacks {len(new)} of the variables, such as {selection.path_of(new[0])}"
        if self._settings.values["use_ema"] or self._layout_error:
            raise MisfitError(f"{reason}. {saving.REBUILD}")
        memory.reset()
        fresh = saving.export({}, memory, self._binding)
        fresh["missed"] = fresh["missed"] + arrays["calls"] // self._settings.batches_per_update
        whole, sources = saving.completed(arrays, paired, fresh)
        saving.restore(memory, whole, sources, self.engine.rule.squared_state)
        warnings.warn(
            f"{self._optimizer.algorithm_name} resumes from the saved state, but {reason}. Each of "
            f"those starts afresh. {saving.REBUILD}.",
            stacklevel=2,
        )

    def _lay_out_as(self, resolved: Resolved, sources: Sequence[int]) -> None:
        if "step" in self._settings.stages:
            return  # The compiled step depends on the present layout.
        memory = self.engine.memory
        self._binding.freeze(resolved, dict(zip(sources, memory.weights, strict=True)))
        layout = self._find_layout(memory.weights, defer_errors=True)
        if (layout.traits, layout.depths) != (memory.traits, memory.depths):
            self._create_engine(layout)

    def _warn_of_fresh_start(self, reason: MisfitError) -> None:
        name = self._optimizer.algorithm_name
        message = f"{name} starts afresh instead of from the saved state: {reason}."
        warnings.warn(message, stacklevel=2)

    def _progress(self) -> Arrays:
        arrays = {"calls": saving.to_array(self._calls)}
        if not self._rate.is_scheduled:
            # As typed, so that it loads exactly before `build` has chosen the rate's dtype.
            arrays["learning_rate"] = np.array(self._rate.as_typed())
        if self._rate.span is not None:
            arrays["span"] = saving.to_array(self._rate.span)
            arrays["pace"] = np.array(self._rate.pace)
        return arrays

    def _set_progress(self, arrays: Arrays) -> None:
        self._calls.assign(arrays["calls"])
        if "learning_rate" in arrays and not self._rate.is_scheduled:
            self._rate.set(float(arrays["learning_rate"]))
        if "span" in arrays and self._rate.span is not None:
            self._rate.span.assign(arrays["span"])
            self._rate.pace = float(arrays.get("pace", 1))
