"""How the best network fares against simpler models, on the same splits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from . import statistics

Verdict = Literal["worse", "undecided", "better"]
Scores = Mapping[str, Mapping[str, Sequence[float]]]
"""By model and metric, one for each replicate in order. The first model ignores its inputs."""
SCOUTED = "scouted_"
"""Before a metric's name: its score on the one split of a study that ended before its race."""

# The validation rows' share over the training rows'. Splits overlap, so more of them can't bring
# the variance below this part of one split's (Nadeau and Bengio, 2003).
_OVERLAP = 0.15 / 0.55
_LEAST_GAIN, _PLAIN_GAIN = 0.01, 0.25


@dataclass(frozen=True)
class Baseline:
    """A simpler model beside the network.

    Attributes:
        means: Of each metric, over the replicates that it and the network both have.
        network: The network's mean of the deciding metric on those.
        is_behind: Whether the network is ahead of it by enough to matter, shown or not.
    """

    name: str
    means: Mapping[str, float]
    replicates: int
    network: float
    verdict: Verdict
    is_behind: bool


def _is_shown(gains: np.ndarray) -> bool:
    if gains.min() > _PLAIN_GAIN:
        return True
    if len(gains) < 2 or gains.mean() < _LEAST_GAIN:
        return False
    error = gains.std(ddof=1) * math.sqrt(1 / len(gains) + _OVERLAP)
    return bool(gains.mean() > statistics.quantile(len(gains), 2 * statistics.ERROR_RATE) * error)


def of_stage(scores: Scores, is_scouted: bool) -> Scores:
    found = {
        name: {
            k.removeprefix(SCOUTED): x
            for k, x in own.items()
            if k.startswith(SCOUTED) == is_scouted
        }
        for name, own in scores.items()
    }
    return {name: own for name, own in found.items() if own}


def judge(scores: Scores, network: Sequence[float], metric: str, maximize: bool) -> list[Baseline]:
    found = []
    for name, own in scores.items():
        count = min(len(network), len(own[metric]))
        ours, theirs = np.array(network[:count]), np.array(own[metric][:count])
        scale = abs(np.nan_to_num(theirs).mean()) or 1.0
        gains = (ours - theirs if maximize else theirs - ours) / scale
        # A split with one class has no AUC.
        gains = np.nan_to_num(gains)
        verdict: Verdict
        verdict = "worse" if _is_shown(gains) else "better" if _is_shown(-gains) else "undecided"
        means = {key: float(np.mean(values[:count])) for key, values in own.items()}
        is_behind = bool(gains.mean() >= _LEAST_GAIN)
        found.append(Baseline(name, means, count, float(ours.mean()), verdict, is_behind))
    return found
