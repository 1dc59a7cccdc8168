"""Running the contract's properties, and reporting those that are broken."""

import functools
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ..optimizer import Optimizer
from . import fitting, processes, state, stepping, tuning
from .harness import NotApplicableError, Subject

# Each public function of these modules is a property.
_HERE: list[Callable[..., Any]] = [
    check
    for module in (stepping, state, tuning, fitting)
    for name, check in vars(module).items()
    if getattr(check, "__module__", None) == module.__name__ and not name.startswith("_")
]
_ELSEWHERE = [processes.fresh_process, processes.replicas, processes.devices, processes.backends]
_CHECKS = [*_HERE, *_ELSEWHERE]

PROPERTIES: dict[str, str] = {check.__name__: check.__doc__ or "" for check in _CHECKS}
"""Each property's name, and what it says."""


class ContractError(AssertionError):
    """Some properties are broken. `broken` holds their names.

    Args:
        failures: For each, the optimizer's name, the property's name and the evidence.
    """

    def __init__(self, failures: list[tuple[str, str, Exception]]) -> None:
        self.broken = {name for _, name, _ in failures}
        lines = []
        for optimizer, name, error in failures:
            cause = "" if type(error) is AssertionError else f"{type(error).__name__}: "
            lines.append(f"{optimizer} breaks `{name}`. {PROPERTIES[name]}\n    {cause}{error}")
        super().__init__("\n".join(lines))


class SkipWarning(UserWarning):
    """A property wasn't checked, since it doesn't apply on this backend or with this Keras."""


def check_optimizer(
    *optimizers: Optimizer | Callable[[], Optimizer],
    only: Collection[str] | None = None,
    skip: Collection[str] = (),
) -> dict[str, str]:
    """Check that optimizers give the same result under every way that Keras trains.

    This shows that a rule is consistent. Only a reference can show that it is the rule you meant.

    Args:
        *optimizers: Subclasses of `kopt.Optimizer`, or instances whose settings are copied.
        only: The names of the `PROPERTIES` to check; all by default.
        skip: Names to leave out.

    Returns:
        The reason for each property that doesn't apply here. Each also gives a `SkipWarning`.

    Raises:
        ContractError: With the name and the evidence of each broken property.
    """
    if unknown := {*(only or ()), *skip} - PROPERTIES.keys():
        raise ValueError(f"Unknown properties {sorted(unknown)}. Choose from {list(PROPERTIES)}.")
    instances = [x() if callable(x) else x for x in optimizers]
    if not instances or not all(isinstance(x, Optimizer) for x in instances):
        raise TypeError(
            f"Expected `kopt.Optimizer` subclasses or instances. Received: {optimizers}"
        )
    subjects = [Subject(x) for x in instances]
    failures, skipped = [], {}
    for check in _CHECKS:
        if check.__name__ in skip or (only is not None and check.__name__ not in only):
            continue
        for subject, error in zip(subjects, _errors(check, subjects), strict=True):
            if isinstance(error, NotApplicableError):
                skipped[check.__name__] = str(error)
            elif error is not None:
                failures.append((subject.name, check.__name__, error))
    for name, reason in skipped.items():
        warnings.warn(f"Skipped `{name}`: {reason}.", SkipWarning, stacklevel=2)
    if failures:
        raise ContractError(failures) from failures[0][2]
    return skipped


def _errors(check: Callable[..., Any], subjects: list[Subject]) -> Iterator[Exception | None]:
    runs: list[Callable[[], Any]] = [functools.partial(check, subject) for subject in subjects]
    if check in _ELSEWHERE:
        try:
            with tempfile.TemporaryDirectory() as folder:
                runs = check(subjects, Path(folder))
        except Exception as error:
            yield from [error] * len(subjects)
            return
    for run in runs:
        try:
            run()
            yield None
        except Exception as error:
            yield error
