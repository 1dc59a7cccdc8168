"""How much a study may spend: a time, or a number of fits."""

import datetime
import math
import re
import time
from typing import Any

from ..errors import KoptError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"


def seconds_of(budget: Any) -> float:
    """Parse text such as `5m` or `1h 30m`, a `timedelta` or seconds. None is no limit."""
    if budget is None:
        return math.inf
    is_delta = isinstance(budget, datetime.timedelta)
    text = str(budget.total_seconds() if is_delta else budget).strip().lower()
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    seconds = sum(float(x) * _UNITS[unit[0]] for x, unit in re.findall(_PART, text))
    if not (re.fullmatch(f"(?:{_PART})+", text) and seconds > 0):
        raise KoptError(
            "Write the budget as a time, such as 90s, 5m or 1h30m, or as '10 fits'. "
            f"Received: {budget!r}"
        )
    return seconds


class Budget:
    """What a study may spend, from now on.

    Attributes:
        fits: Infinite unless it was given in fits, and likewise `seconds`.
        end: On the clock of `time.monotonic`.
    """

    def __init__(self, budget: Any) -> None:
        in_fits = re.fullmatch(r"(\d+(?:\.\d+)?) ?fits?", str(budget).strip().lower())
        self.fits = float(in_fits[1]) if in_fits else math.inf
        if self.fits < 1:
            raise KoptError(f"A budget must pay for at least 1 fit. Received: {budget!r}")
        self.seconds = math.inf if in_fits else seconds_of(budget)
        self.end = time.monotonic() + self.seconds

    @property
    def end_of_hashing(self) -> float:
        """A slow stream may have a tenth of the time. Then its study can't be proven to repeat."""
        return time.monotonic() + self.seconds / 10

    def end_of_training(self, contenders: int) -> float:
        """The report's figures take a few seconds of the budget."""
        return self.end - min(self.seconds / 2, 2 + 0.25 * contenders)
