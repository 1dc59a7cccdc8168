"""From a comparison's runs to its ranking."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..records import RATE, Entry, Run, Study
from . import baselines, statistics
from .race import LOOKS, Race, Setting, Verdict, settings_of

GOOD_WITHIN = 0.25
_CURVES_FROM = 8


@dataclass
class Standing:
    """One contender's best setting, and how it fared.

    Attributes:
        runs: All of the contender's runs.
        leader: The best setting of all, whose replicates every mean is adjusted to.
        drawn: Its best setting's runs, with curves, on the replicates that all contenders have.
    """

    runs: list[Run]
    setting: Setting
    defaults: Setting | None
    leader: Setting
    verdict: Verdict
    gap: statistics.Gap | None
    drawn: list[Run] = field(default_factory=list)

    @property
    def entry(self) -> Entry:
        return self.runs[0].entry

    @property
    def finals(self) -> list[Run]:
        return self.setting.runs

    @property
    def facts(self) -> Mapping[str, str]:
        return self.finals[0].result.facts

    @property
    def diverged(self) -> int:
        return self.setting.costs.count(math.inf)

    @property
    def fit_seconds(self) -> float:
        """The median time of its best setting's runs, without compiling and evaluating."""
        return float(np.median([run.result.train_seconds for run in self.finals]))

    @property
    def state_bytes(self) -> float:
        return self.finals[0].result.summary.get("state_bytes", math.nan)

    def values(self, name: str, setting: Setting | None = None) -> np.ndarray:
        """A value for each replicate. Splits differ in difficulty, so those of a setting that
        left the race early are moved by as much as the leader's are on them."""
        own, leaders = (
            np.array([run.result.last(name) for run in x.runs])
            for x in (setting or self.setting, self.leader)
        )
        if len(own) >= len(leaders) or not name.startswith("val_"):
            return own
        whole, shared = leaders.mean(), leaders[: len(own)].mean()
        is_positive_loss = name.endswith("loss") and leaders.min() > 0
        return own * whole / shared if is_positive_loss else own + whole - shared

    def mean(self, name: str) -> float:
        """NaN if a replicate diverged."""
        return float(self.values(name).mean())

    def untuned(self, name: str) -> float:
        return float(self.values(name, self.defaults).mean()) if self.defaults else math.nan

    def curves(self, name: str) -> np.ndarray:
        """Replicates by epochs. One that stopped early stays where it was, unless it diverged."""
        rows = [(run.result.curves[name], run.result.diverged) for run in self.drawn]
        epochs = max(len(row) for row, _ in rows)
        return np.array(
            [
                [*row, *[math.nan if diverged else row[-1]] * (epochs - len(row))]
                for row, diverged in rows
            ]
        )

    @functools.cached_property
    def rates(self) -> tuple[list[float], list[float]]:
        """The rates that were screened, in order, and their losses."""
        runs = [run for run in self.runs if run.trial.seed == 0 and RATE in run.trial.tuned]
        tried = sorted((run.trial.tuned[RATE], run.result.score) for run in runs)
        return [rate for rate, _ in tried], [loss for _, loss in tried]

    @functools.cached_property
    def judged_rates(self) -> dict[float, bool]:
        """Each rate that was tried, in order, and whether it came near this contender's best loss.

        One that raced is held against the best setting, on the same replicates. Any other is held
        against the best loss in screening.
        """
        best = min(self.rates[1], default=math.inf)
        is_good = {rate: _is_near(x, best) for rate, x in zip(*self.rates, strict=True)}
        own = {run.trial.seed: run.result.score for run in self.finals}
        raced = collections.defaultdict(list)
        for run in self.runs:
            if run.trial.seed in own and self.rates[0]:
                raced[run.trial.tuned.get(RATE) or run.result.hyperparameters[RATE]].append(run)
        for rate, runs in raced.items():
            losses = sum(x.result.score for x in runs), sum(own[x.trial.seed] for x in runs)
            is_good[rate] = _is_near(*losses)
        if is_good and not self.diverged:
            is_good[self.setting.rate] = True
        return dict(sorted(is_good.items()))

    @property
    def good_rates(self) -> list[float] | None:
        """The ends of the unbroken run of good rates around the chosen one."""
        for is_good, run in itertools.groupby(self.judged_rates, self.judged_rates.get):
            if is_good and self.setting.rate in (rates := list(run)):
                return [rates[0], rates[-1]]
        return None

    @property
    def edge(self) -> str | None:
        """The side of the best rate on which none was tried, if the rate was tuned."""
        tried = {run.trial.tuned[RATE] for run in self.runs if RATE in run.trial.tuned}
        if not tried or self.diverged:
            return None
        rate = self.setting.rate
        return "low" if rate <= min(tried) else "high" if rate >= max(tried) else None

    def cost_to(self, target: float, unit: str) -> float:
        """At the first epoch whose mean validation loss is at the target; NaN if there is none."""
        reached = np.flatnonzero(self.curves("val_loss").mean(0) <= target)
        return float(np.median(self.curves(unit)[:, reached[0]])) if len(reached) else math.nan


def _is_near(loss: float, best: float) -> bool:
    return math.isfinite(loss) and loss <= best + GOOD_WITHIN * abs(best)


def _settings(study: Study, runs: dict[str, list[Run]]) -> dict[str, list[Setting]]:
    """Each contender's settings, without an unfinished study's last, incomplete replicate."""
    most = max((run.trial.seed for own in runs.values() for run in own), default=0)
    up_to = most if study.finished else most - 1
    found = {}
    for name, own in runs.items():
        # Contenders that have nothing to tune aren't screened.
        if up_to > 0 or all(run.trial.seed for x in runs.values() for run in x):
            found[name] = settings_of(own, study.objective, max(1, up_to))
        else:
            screened = [run for run in own if run.trial.seed == 0]
            screened.sort(key=lambda run: sorted(run.trial.tuned.items()))
            found[name] = [
                Setting(x.trial.tuned, [x], [study.objective.cost(x.result)]) for x in screened
            ]
    return {name: own for name, own in found.items() if own}


class Leaderboard:
    """The standings, best first.

    Args:
        with_curves: Completes a run that holds only its last values.

    Attributes:
        errors: By contender, for those that raised an exception or have no run to be ranked by.
        baseline_scores: The scores of simpler models, for a table.
        missing: How many of the study's runs are no longer there.
    """

    def __init__(
        self, study: Study, runs: Sequence[Run], with_curves: Callable[[Run], Run] = lambda run: run
    ) -> None:
        self.baseline_scores: baselines.Scores = {}
        self.study, self.missing = study, max(0, study.runs - len(runs))
        self.errors = {run.entry.name: run.result.error for run in runs if run.result.error}
        whole = [run for run in runs if run.trial.is_whole]
        groups = ([run for run in whole if run.entry.key == key] for key in study.contenders)
        own = {x[0].entry.name: x for x in groups if x and x[0].entry.name not in self.errors}
        settings = raced = _settings(study, own)
        if study.format == 1:
            # Then the defaults ran beside the tuned choice, and couldn't be chosen.
            raced = _settings(
                study, {k: [x for x in own[k] if x.trial.phase == "final"] for k in own}
            )
        self.race = Race(raced, 1 if study.seeds else len(LOOKS))
        if study.finished:
            self.errors |= {
                x: "Its runs are missing from the store." for x in own if x not in raced
            }
        self.standings = [self._standing(name, own[name], settings[name]) for name in raced]
        self.standings.sort(key=self._rank)
        shared = min([_CURVES_FROM, *(x.setting.replicates for x in self.standings)])
        for standing in self.standings:
            # A mean over the survivors alone would make a contender that diverged look good.
            lost = [run for run in standing.finals[shared:] if run.result.diverged][:1]
            standing.drawn = [with_curves(run) for run in standing.finals[:shared] + lost]

    def _standing(self, name: str, runs: list[Run], settings: list[Setting]) -> Standing:
        best, verdict = self.race.best[name], self.race.verdict(name)
        leader = self.race.leader or best
        defaults = next((x for x in settings if not x.tuned), None)
        gap = None if verdict in ("best", "diverged") else self.race.gap(best, leader)
        standing = Standing(runs, best, defaults, leader, verdict, gap)
        if verdict == "worse" and standing.edge:
            standing.verdict = "undecided"
        return standing

    def _rank(self, standing: Standing) -> tuple[int, bool, float]:
        score = 0.0 if standing.diverged else standing.mean(self.score_name)
        return (
            standing.diverged,
            standing.verdict != "best",
            -score if self.study.maximize else score,
        )

    @property
    def score_name(self) -> str:
        return f"val_{self.study.objective.metric}"

    @property
    def curve_names(self) -> list[str]:
        """The curves that are worth drawing, and that all contenders have."""
        names = dict.fromkeys(
            [self.score_name, "val_loss", "train_loss", f"val_{self.study.metric}"]
        )
        drawn = [run for standing in self.standings for run in standing.drawn]
        return [name for name in names if all(name in run.result.curves for run in drawn)]

    @property
    def best(self) -> Standing | None:
        return next((x for x in self.standings if x.verdict == "best"), None)

    @property
    def users(self) -> Standing | None:
        """The standing of the optimizer that the user's model was compiled with."""
        return next((x for x in self.standings if x.entry.name == self.study.current), None)

    @property
    def is_scouted(self) -> bool:
        """Whether the study ended before its race, so that each setting has had one run."""
        return all(x.finals[0].trial.seed == 0 for x in self.standings)

    @property
    def advised(self) -> Standing | None:
        """What to use: the best, or the user's own if that is shown to be close."""
        if not self.has_learned:
            return None
        return self.users if self.users and self.users.verdict == "tied" else self.best

    @property
    def reference(self) -> Standing | None:
        """Whose cost the others' stands beside: the user's own, or Adam's, or the fastest."""
        adams = [
            x for x in self.standings if x.entry.optimizer.partition("(")[0] in ("adam", "adamw")
        ]
        return self.users or min(adams or self.standings, key=lambda x: x.fit_seconds, default=None)

    @property
    def gain(self) -> statistics.Gap | None:
        """By what share of the user's own score the best is ahead of it."""
        if not (self.best and self.users) or self.users.diverged:
            return None
        gap = self.race.gap(self.best.setting, self.users.setting)
        return statistics.Gap(-gap.estimate, -gap.high, -gap.low)

    @property
    def rivals(self) -> list[baselines.Baseline]:
        """The simpler models, beside the best setting."""
        own = [run.result.last(self.score_name) for run in self.best.finals] if self.best else []
        scores = baselines.of_stage(self.baseline_scores, self.is_scouted) if own else {}
        return baselines.judge(scores, own, self.score_name, self.study.maximize)

    @property
    def has_learned(self) -> bool:
        """False if the best setting isn't shown to beat a guess that ignores the inputs.

        One run each can show little, so after scouting it need only be ahead.
        """
        return all(
            x.is_behind if self.is_scouted else x.verdict == "worse" for x in self.rivals[:1]
        )

    @property
    def target_loss(self) -> float:
        """The median contender's final validation loss, on the replicates that all have."""
        losses = sorted(x.curves("val_loss").mean(0)[-1] for x in self.standings if not x.diverged)
        return float(losses[len(losses) // 2]) if losses else math.nan

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        target = self.target_loss
        return [self._row(standing, target) for standing in self.standings]

    def _row(self, x: Standing, target: float) -> dict[str, Any]:
        first, metric, score = x.finals[0], self.study.metric, self.score_name
        measured = [x.removeprefix("test_") for x in first.result.summary if x.startswith("test_")]
        shown = sorted({*filter(None, [metric]), *measured} - {"loss"})
        metrics = [f"{prefix}_{name}" for name in shown for prefix in ("val", "test")]
        low, high = statistics.next_value(list(x.values(score)), on_logs=not self.study.maximize)
        hyperparameters, reference = first.result.hyperparameters, self.reference or x
        return {
            "contender": x.entry.name,
            "optimizer": x.entry.optimizer,
            "batch_size": x.entry.batch_size,
            "schedule": x.entry.schedule,
            "verdict": x.verdict,
            "replicates": x.setting.replicates,
            "score": x.mean(score),
            "score_low": low,
            "score_high": high,
            "val_loss": x.mean("val_loss"),
            "gap": x.gap.estimate if x.gap else math.nan,
            "gap_low": x.gap.low if x.gap else math.nan,
            "gap_high": x.gap.high if x.gap else math.nan,
            "test_loss": x.mean("test_loss"),
            **{name: x.mean(name) for name in metrics},
            "diverged": x.diverged,
            "default_score": x.untuned(score),
            "default_val_loss": x.untuned("val_loss"),
            "default_diverged": x.defaults.costs.count(math.inf) if x.defaults else 0,
            "steps": first.trial.steps or self.study.steps,
            "fit_seconds": x.fit_seconds,
            "time_ratio": x.fit_seconds / (reference.fit_seconds or math.nan),
            "state_bytes": x.state_bytes,
            "state_ratio": x.state_bytes / (reference.state_bytes or math.nan),
            "updates_to_target": x.cost_to(target, "updates"),
            "examples_to_target": x.cost_to(target, "examples"),
            "seconds_to_target": x.cost_to(target, "train_seconds"),
            "good_rates": x.good_rates,
            "edge": x.edge,
            "tuned": dict(first.trial.tuned),
            "hyperparameters": {k: v for k, v in hyperparameters.items() if v not in (None, "inf")},
            "code": first.code,
        }
