"""What a study does with a small budget, within bounds, and at equal time."""

import functools
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments.protocol import equal_time
from kopt.experiments.protocol.allowance import Fits, Length, Seconds
from kopt.experiments.protocol.racing import Racing
from kopt.experiments.protocol.sampler import Sampler
from kopt.experiments.records import RATE, Objective, Study
from kopt.experiments.report.comparison import Comparison
from support.memory import STEPS, FormulaWorker, MemoryStorage, carry_out

DEFAULTS = {RATE: 1e-3, "beta_1": 0.9}


def protocol(allowance=None, names=("mine", "a", "b", "c", "d"), seeds=None, **space):
    def sampler(name):
        own = {} if name == "mine" else {RATE: (1e-4, 0.1)} | space
        return Sampler(own, 12, DEFAULTS, bounded=space)

    lengths = dict.fromkeys(names, Length(STEPS, STEPS // 8))
    current = "mine" if "mine" in names else None
    return Racing(
        {x: sampler(x) for x in names}, Objective(), seeds, current, allowance or Fits(), lengths
    )


def bowl(best=4e-3, heights=None, collapses_from=math.inf):
    """A short run is worse, and likes a higher rate."""

    def loss(name, trial):
        rate, share = trial.tuned.get(RATE, 1e-3), (trial.steps or STEPS) / STEPS
        distance = math.log(rate / best * share**0.4)
        height = ({"mine": 1.3} | (heights or {})).get(name, 1)
        return (
            8.0
            if rate > collapses_from
            else min(7.9, height * share**-0.2 * (1 + 0.1 * distance**2))
        )

    return loss


def compared(racing, worker, storage=None, **options):
    runs = carry_out(racing, [worker], storage, **options)
    study = Study(
        "",
        "",
        1,
        12,
        racing.seeds,
        list(racing.samplers),
        None,
        "",
        current=racing.current,
        finished=False,
    )
    return Comparison(study, runs)


def spent(worker):
    return sum(trial.steps or STEPS for _, trial in worker.trained) / STEPS


@given(st.floats(1, 90), st.floats(1e-4, 0.05))
def test_a_number_of_fits_is_never_exceeded_and_always_gives_an_answer(fits, best):
    worker = FormulaWorker(bowl(best))
    found = compared(protocol(Fits(fits)), worker)
    assert fits - 1 < spent(worker) <= fits + 1e-6
    assert found.users and all(run.trial.steps is None for x in found.standings for run in x.runs)
    assert fits < 5 or found.best is not found.users


@pytest.mark.parametrize("best", [3e-4, 4e-3, 0.03])
def test_five_fits_find_the_optimizer_and_its_rate(best):
    found = compared(protocol(Fits(5)), FormulaWorker(bowl(best, {"b": 0.8})))
    assert found.best.entry.name == "b" and 0.5 < found.best.setting.rate / best < 2
    assert "lowers your validation loss" in found.verdict
    assert "one run each, and not confirmed" in found.verdict and found.paste_line


def test_a_plateau_of_collapsed_rates_is_left_downwards():
    found = compared(protocol(Fits(6)), FormulaWorker(bowl(3e-5, collapses_from=2e-4)))
    assert found.best.setting.rate < 1e-4


def test_a_larger_budget_carries_on_and_a_large_enough_one_races():
    storage, again = MemoryStorage(), FormulaWorker(bowl())
    first = compared(protocol(Fits(8)), FormulaWorker(bowl()), storage)
    assert compared(protocol(Fits(8)), again, storage).to_json() == first.to_json()
    assert not again.trained
    assert not compared(protocol(Fits(900)), again, storage).is_scouted
    assert len(storage.runs) > len(again.trained)


def test_in_a_time_budget_a_contender_that_is_too_slow_gets_one_short_run(monkeypatch):
    worker = FormulaWorker(bowl(), seconds={"b": 12})
    clock = lambda: sum((x.steps or STEPS) * worker.seconds.get(k, 1) for k, x in worker.trained)  # noqa: E731
    monkeypatch.setattr(time, "monotonic", clock)
    found = compared(protocol(Seconds(10 * STEPS, 10 * STEPS)), worker)
    assert [x.phase for name, x in worker.trained if name == "b"] == ["short"]
    assert 9 * STEPS < clock() <= 10 * STEPS and found.best.setting.rate == 0.00422


@pytest.mark.parametrize("allowance", [Fits(), Fits(7)])
@pytest.mark.parametrize(
    "space", [{RATE: (1e-5, 1e-4)}, {RATE: [1e-5, 3e-5]}, {"beta_1": (0.5, 0.6)}, {"beta_1": [0.1]}]
)
def test_no_trial_leaves_the_users_space(space, allowance):
    worker = FormulaWorker(bowl())
    compared(protocol(allowance, names="ab", **space), worker)
    ((name, span),) = space.items()
    values = {(DEFAULTS | trial.tuned)[name] for _, trial in worker.trained}
    assert (
        values == set(span)
        if isinstance(span, list)
        else span[0] <= min(values) <= max(values) <= span[1]
    )


def test_a_fixed_setting_with_one_seed_trains_once():
    for names in (["mine"], ["mine", "a"]):
        worker = FormulaWorker(bowl())
        compared(protocol(names=names, seeds=1), worker)
        assert [name for name, _ in worker.trained].count("mine") == 1


def test_at_equal_time_a_slow_contender_gets_fewer_steps_and_loses():
    racing, storage = protocol(names=("mine", "a", "b"), seeds=2), MemoryStorage()
    loss, ask = bowl(heights={"b": 0.9}), functools.partial(equal_time.ask, racing, "mine")
    assert compared(racing, FormulaWorker(loss, {"b": 4})).best.entry.name == "b"
    found = compared(racing, FormulaWorker(loss, {"b": 4}), storage, ask=ask)
    assert {row["contender"]: row["steps"] for row in found.rows} == {
        "a": 160,
        "b": 40,
        "mine": 160,
    }
    assert found.best.entry.name == "a" and "steps_per_epoch=160" in found.paste_line
    # The times are stored, so a faster machine changes nothing.
    assert compared(racing, FormulaWorker(loss), storage, ask=ask).to_json() == found.to_json()


def test_a_slow_winner_is_said_to_be_slow_and_the_cheapest_rival_is_named():
    def verdict(height):
        worker = FormulaWorker(bowl(heights={"b": 0.9, "a": height, "mine": 2}), {"b": 4})
        return compared(protocol(names=("mine", "a", "b"), seeds=4), worker).verdict

    assert "A fit with b takes 4.0 times as long as with mine." in verdict(0.91)
    assert "worse is a at 0.00422: 1.1% behind, in 25% of b's time." in verdict(0.91)
    assert "Every faster contender is worse." in verdict(1.5)
