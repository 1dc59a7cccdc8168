"""How long a study may take."""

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
            f"Write the budget as a time, such as 90s, 5m or 1h30m. Received: {budget!r}"
        )
    return seconds


class Budget:
    """A study's time, from now on.

    Attributes:
        end: On the clock of `time.monotonic`.
    """

    def __init__(self, budget: Any) -> None:
        self.seconds = seconds_of(budget)
        self.end = time.monotonic() + self.seconds

    def end_of_training(self, contenders: int) -> float:
        """The report's figures take a few seconds of the budget."""
        return self.end - min(self.seconds / 2, 2 + 0.25 * contenders)
