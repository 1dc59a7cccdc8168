"""An optimizer's groups as flat hyperparameters, such as `backbone.rate_scale`."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kopt.settings.groups import Group


def selectors(group: Group) -> list[str | int]:
    """What it selects by."""
    return [*group.patterns, *([f"role={group.role}"] if group.role else [])]


def _with(group: Group, settings: Mapping[str, Any]) -> Group:
    return Group(group.patterns, role=group.role, **settings)


def _labels(groups: Sequence[Group]) -> list[str]:
    """Their patterns and roles, in the characters that MLflow allows. A repeat gets a number."""
    texts = [" ".join(map(str, [*x.patterns, x.role or ""])) for x in groups]
    plain = [re.sub(r"\W+", "_", text).strip("_")[:100] for text in texts]
    return [
        f"{x or 'group'}_{i + 1}" if not x or x in plain[:i] else x for i, x in enumerate(plain)
    ]


def flattened(groups: Sequence[Group]) -> dict[str, Any]:
    pairs = zip(_labels(groups), groups, strict=True)
    return {f"{label}.{name}": x for label, group in pairs for name, x in group.settings.items()}


def folded(settings: Mapping[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """Arguments for a constructor, with new groups that have these settings' values."""
    arguments = {name: x for name, x in settings.items() if "." not in name}
    if groups:
        arguments["groups"] = [
            _with(g, {k: settings.get(f"{label}.{k}", x) for k, x in g.settings.items()})
            for label, g in zip(_labels(groups), groups, strict=True)
        ]
    return arguments


def limited_to(groups: Sequence[Group], known: Collection[str]) -> list[Group]:
    """New groups, with only the settings that another optimizer has too."""
    return [
        _with(g, {k: x for k, x in g.settings.items() if k in {*known, "rate_scale"}})
        for g in groups
    ]


def assign(optimizer: Any, name: str, value: Any) -> None:
    """`setattr`, also for a flat name."""
    label, _, setting = name.rpartition(".")
    owner = optimizer.groups[_labels(optimizer.groups).index(label)] if label else optimizer
    setattr(owner, setting, value)
