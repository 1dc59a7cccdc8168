"""Which trials a study asks for, and which worker gets them."""

import itertools
import math

import pytest
from kopt.experiments.analysis.statistics import edge
from kopt.experiments.protocol.sampler import Sampler, space_of
from kopt.experiments.protocol.tuning import TuneThenConfirm
from support.memory import FormulaWorker, MemoryStorage, carry_out

DEFAULTS = {"learning_rate": 1e-3, "beta_1": 0.9, "beta_2": 0.999, "warmup_steps": 0}


def protocol(names="a", trials=12, seeds=2, users=None, fixed=()):
    space = space_of((1e-4, 0.1), DEFAULTS, trials, users or {}, fixed)
    return TuneThenConfirm({name: Sampler(space, trials, DEFAULTS) for name in names}, seeds)


def bowl(best_rate=3e-3):
    return lambda _, trial: abs(math.log(trial.tuned.get("learning_rate", 1e-3) / best_rate))


def points(best_rate=3e-3, **options):
    runs = carry_out(protocol(**options), [FormulaWorker(bowl(best_rate))])
    return [run.trial.tuned for run in runs if run.trial.phase == "tune"]


def test_it_tunes_on_one_seed_then_runs_the_best_and_the_defaults_on_fresh_ones():
    trials = [run.trial for run in carry_out(protocol(trials=3), [FormulaWorker(bowl(0.01))])]
    assert [(x.phase, x.seed, x.tuned.get("learning_rate")) for x in trials] == [
        *(("tune", 0, rate) for rate in (0.00316, 0.0178, 0.000562)),
        *(("final", seed, 0.0178) for seed in (1, 2)),
        *(("default", seed, None) for seed in (1, 2)),
    ]


def test_equal_spaces_get_equal_and_distinct_points():
    both = points(names="ab")
    assert both[:12] == both[12:] and len({x["learning_rate"] for x in both}) == 12


def test_larger_budgets_tune_more_but_never_what_was_given():
    assert set(points(trials=24)[0]) == {"learning_rate"}
    assert set(points(trials=25)[0]) == {"learning_rate", "beta_1", "beta_2", "weight_decay"}
    assert set(points(trials=25, fixed={"beta_2", "weight_decay"})[0]) == {
        "learning_rate",
        "beta_1",
    }
    assert points(fixed={"learning_rate"}) == []


def test_users_give_their_own_space():
    users = {"learning_rate": (1e-3, 1e-2), "beta_1": (0.5, 0.6), "warmup_steps": (0, 50)}
    for point in points(users=users | {"rho": (0.1, 0.2)}):
        assert point.keys() == users.keys() and type(point["warmup_steps"]) is int
        assert all(low <= point[name] <= high for name, (low, high) in users.items())


@pytest.mark.parametrize(
    ("best_rate", "flag"), [(0.2, None), (5e-5, None), (1e4, "high"), (1e-9, "low")]
)
def test_the_search_goes_beyond_an_edge_and_flags_it_if_it_stays(best_rate, flag):
    rates = [x["learning_rate"] for x in points(best_rate)]
    losses = [abs(math.log(rate / best_rate)) for rate in rates]
    assert len(set(rates)) == 12 and not 1e-4 < rates[losses.index(min(losses))] < 0.1
    assert edge(rates, losses) == flag


def test_an_error_ends_one_contender_only():
    runs = carry_out(protocol("abc"), [FormulaWorker(lambda name, _: 1 / (name != "b"))])
    assert "".join(run.entry.name for run in runs) == "a" * 16 + "b" + "c" * 16


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_workers_change_no_result_and_each_stays_with_its_contender(count):
    workers = [FormulaWorker(bowl()) for _ in range(count)]
    expected = carry_out(protocol("abcde"), [FormulaWorker(bowl())])
    assert carry_out(protocol("abcde"), workers) == expected
    turns = [name for worker in workers for name, _ in itertools.groupby(worker.trained)]
    assert sorted(turns) == list("abcde")


def test_a_retired_worker_gets_nothing_while_another_is_left():
    retired, live = FormulaWorker(bowl()), FormulaWorker(bowl())
    retired.retired = True
    carry_out(protocol("ab"), [retired, live])
    assert (len(retired.trained), len(live.trained)) == (0, 32)
    assert len(carry_out(protocol("ab"), [retired])) == 32


def test_only_what_storage_lacks_is_trained():
    storage, worker = MemoryStorage(), FormulaWorker(bowl())
    carry_out(protocol("a"), [FormulaWorker(bowl())], storage)
    assert len(carry_out(protocol("ab", seeds=3), [worker], storage)) == 36
    assert "".join(worker.trained) == "aa" + "b" * 18
