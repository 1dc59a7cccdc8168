"""The values of an optimizer's fields, for all variables and for those in its groups."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..backend.base import Precision
from ..rules.fields import Field, Stage, Values, number
from .groups import Group

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
_RATE_SCALE: Field = number(1.0)

Membership = tuple[int, ...]
"""The groups that a variable is in, as indices into `groups`."""
Check = Callable[[Values], None]


def _check_clipping(values: Values) -> None:
    clips = {name: values[name] for name in _CLIPS if values[name] is not None}
    if len(clips) > 1:
        raise ValueError(f"Only one kind of clipping can be set. Received: {clips}")


class Settings:
    """The values of an optimizer's fields.

    A compiled step can't change its structure. So once a field's stage is reached, a switch keeps
    its value, and a number that is off stays off. Such a change is refused, never ignored.

    Attributes:
        before_change: Called before a new value, or a new rate, is stored for the compiled step.
        cohorts: The settings for each combination of groups that some variable is in.
        stages: Those that the optimizer has reached.
    """

    def __init__(self, fields: Mapping[str, Field], given: Values, check: Check) -> None:
        self.fields, self._check = dict(fields), check
        self.values: dict[str, Any] = {}
        self.before_change: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None
        self.cohorts: dict[Membership, Settings] = {}
        self.stages: set[Stage] = set()
        self._fixed: dict[str, bool] = {}
        defaults = {name: field.default for name, field in fields.items()}
        for name, value in (defaults | dict(given)).items():
            self.values[name] = self._field(name).check(name, value)
        _check_clipping(self.values)
        self.refresh()

    def set(self, name: str, value: Any) -> None:
        before = dict(self.values)
        self._take(name, value)
        try:
            self.refresh()
        except ValueError:
            self.values.update(before)
            self.refresh()
            raise

    def extend(self, name: str, patterns: Any) -> None:
        """Add to a list of patterns."""
        self.set(name, self.values[name] + self.fields[name].check(name, patterns))

    def _take(self, name: str, value: Any) -> None:
        value = self._field(name).check(name, value)
        if name in self.values and value == self.values[name]:
            return
        if name in self._fixed:
            self._refuse_new_structure(name, value)
        _check_clipping(self.values | {name: value})
        self._check(self.values | {name: value})
        self.values[name] = value

    def _field(self, name: str, *others: str) -> Field:
        if name not in self.fields:
            near = difflib.get_close_matches(name, [*self.fields, "learning_rate", *others])
            hint = f" Did you mean {' or '.join(near)}?" if near else ""
            raise ValueError(f"Unknown argument `{name}`.{hint}")
        return self.fields[name]

    def _refuse_new_structure(self, name: str, value: Any) -> None:
        field = self.fields[name]
        if field.is_number and self._fixed[name] == field.is_on(value):
            return
        if field.is_number and self._fixed[name] and field.neutral is not None:
            return
        raise ValueError(
            f"`{name}` can't change from {self.values[name]!r} to {value!r} now: that needs "
            "other state or another compiled step. Give it to a new optimizer's constructor."
        )

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.values.get("groups", ())

    @property
    def batches_per_update(self) -> int:
        return self.values["gradient_accumulation_steps"] or 1

    @property
    def precision(self) -> Precision:
        chosen = self.values.get("matmul_dtype", "float32")
        if chosen == "auto":
            return Precision(on_gpu=self.fields["matmul_dtype"].on_gpu)
        return Precision(chosen, chosen)

    def refresh(self) -> None:
        """Check the groups, and pass every value on to the cohorts and the compiled step."""
        for group in self.groups:
            group.subscribers.add(self)
            for name, value in group.settings.items():
                group.settings[name] = self._field_for_group(name).check(name, value)
        for membership, cohort in self.cohorts.items():
            for name, value in self._values_within(membership).items():
                cohort._take(name, value)
        self.before_change()
        self.on_change()

    def _field_for_group(self, name: str) -> Field:
        if name == "learning_rate":
            raise ValueError("A group takes `rate_scale`, a factor on the one `learning_rate`.")
        field = _RATE_SCALE if name == "rate_scale" else self._field(name, "rate_scale")
        if field.shared or not field.is_number:
            raise ValueError(
                f"A group can't have its own `{name}`, which holds for all variables together. "
                "Give it to the optimizer."
            )
        return field

    def _values_within(self, membership: Membership) -> dict[str, Any]:
        values = self.values | {"rate_scale": 1.0, "groups": ()}
        for place in membership:
            given = self.groups[place].settings
            followers = {k: x.follows for k, x in self.fields.items() if x.follows in given}
            values |= {name: given[str(leader)] for name, leader in followers.items()} | given
        return values

    def form_cohorts(self, memberships: Iterable[Membership]) -> None:
        cohorts = {}
        for membership in sorted(filter(None, {*memberships})):
            fields = self.fields | {"rate_scale": _RATE_SCALE}
            cohort = Settings(fields, self._values_within(membership), self._check)
            self._check(cohort.values)
            cohorts[membership] = cohort
            for stage in self.stages:
                cohort.reach(stage)
        self.cohorts = cohorts

    def within(self, membership: Membership) -> "Settings":
        return self.cohorts[membership] if membership else self

    def fix(self, *names: str) -> None:
        for name in names:
            self._fixed.setdefault(name, self.fields[name].is_on(self.values[name]))

    def reach(self, stage: Stage) -> None:
        if stage not in self.stages:
            self.stages.add(stage)
            self.fix(*(name for name, field in self.fields.items() if field.fixed_at == stage))
            for cohort in self.cohorts.values():
                cohort.reach(stage)

    def is_on(self, name: str) -> bool:
        """Whether the compiled step makes use of this number."""
        if name in self._fixed:
            return self._fixed[name]
        return self.fields[name].is_on(self.values[name])

    def is_on_anywhere(self, name: str) -> bool:
        """Whether it is on here or in any group."""
        return self.is_on(name) or any(x.is_on(name) for x in self.cohorts.values())

    def is_read(self, name: str) -> bool:
        """Whether a rule gets this number as a tensor, and not as None."""
        return self.is_on(name) or self.fields[name].fixed_at == "never"

    def numbers(self) -> dict[str, float]:
        """Every hyperparameter, as a compiled step reads it."""
        return {
            name: (field.neutral or 0.0) if self.values[name] is None else self.values[name]
            for name, field in self.fields.items()
            if field.is_number
        }

    def vector(self) -> list[float]:
        """These numbers, and then those of each cohort."""
        return [x for own in (self, *self.cohorts.values()) for x in own.numbers().values()]

    def start_in_vector(self, membership: Membership) -> int:
        earlier = [(), *self.cohorts]
        return sum(len(self.within(x).numbers()) for x in earlier[: earlier.index(membership)])
