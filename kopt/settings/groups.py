"""Other hyperparameters for some of the variables."""

import functools
import re
import weakref
from collections.abc import Iterable
from typing import Any

from ..model.roles import ROLES
from ..rules.fields import Field, parse_patterns


class Group:
    """Other hyperparameters for some of the variables, for an optimizer's `groups`.

        kopt.AdamW(1e-3, groups=[kopt.Group("backbone", rate_scale=0.1)])
        kopt.AdamW(1e-3, groups=[kopt.Group(role="vector", weight_decay=0)])

    A variable can be in several groups. For each setting, the last one that gives it wins. The
    settings are attributes, which you can change at any time: `group.rate_scale = 0.5`.

    Args:
        patterns: One or more names of variables, layers or nested models, or regular expressions.
        role: "vector" for biases and norms, "embedding", "hidden" or "output". With `patterns`
            too, it takes the variables that have this role among those that are named.
        **settings: `rate_scale`, a factor on the learning rate, and any of the optimizer's numbers,
            such as `weight_decay` or `beta_2`.
    """

    patterns: tuple[str | int, ...]
    role: str | None
    settings: dict[str, Any]
    subscribers: "weakref.WeakSet[Any]"  # The `Settings` to refresh after a change.

    def __init__(
        self, patterns: str | Iterable[str | int] = (), *, role: str | None = None, **settings: Any
    ) -> None:
        try:
            parsed = parse_patterns(patterns)
        except (TypeError, re.error):
            parsed = None
        if parsed is None or not (parsed or role):
            raise ValueError(
                "A group needs one or more names or regular expressions, or a `role`. "
                f"Received: patterns={patterns!r}"
            )
        if role not in (None, *ROLES):
            raise ValueError(f"A group's `role` must be one of {[*ROLES]}. Received: role={role!r}")
        vars(self).update(
            patterns=parsed, role=role, settings=settings, subscribers=weakref.WeakSet()
        )

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("settings", ()):
            raise AttributeError(f"This group doesn't give `{name}`.")
        return self.settings[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            raise ValueError(f"A group's `{name}` can't be replaced. Make a new group.")
        before = self.settings
        try:
            self._change_to(before | {name: value})
        except ValueError:
            self._change_to(before)
            raise

    def _change_to(self, settings: dict[str, Any]) -> None:
        vars(self)["settings"] = settings
        for subscriber in self.subscribers:
            subscriber.refresh()

    def get_config(self) -> dict[str, Any]:
        role = {"role": self.role} if self.role else {}
        return {"patterns": list(self.patterns), **role, **self.settings}

    def __reduce__(self) -> Any:
        return functools.partial(Group, **self.get_config()), ()

    def __repr__(self) -> str:
        config = self.get_config()
        patterns = config.pop("patterns")
        first = [repr(patterns[0] if len(patterns) == 1 else patterns)] if patterns else []
        named = [f"{name}={value!r}" for name, value in config.items()]
        return f"kopt.Group({', '.join(first + named)})"


def group_list() -> Field:
    """Declare a list of groups, or of their configs."""

    def parse(value: Any) -> tuple[Group, ...]:
        entries = (value,) if isinstance(value, Group) else value or ()
        return tuple(x if isinstance(x, Group) else Group(**x) for x in entries)

    return Field((), "Groups", "a list of `kopt.Group`", parse)
