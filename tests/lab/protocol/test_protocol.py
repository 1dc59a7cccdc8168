"""Which trials a study asks for, what it concludes from them, and which worker gets them."""

import collections
import math
import threading
import time
import zlib
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments.execution import driver
from kopt.experiments.protocol.racing import Racing
from kopt.experiments.protocol.sampler import Sampler, space_of
from kopt.experiments.records import Objective, Study
from kopt.experiments.report.comparison import Comparison
from support.memory import FormulaWorker, MemoryStorage, carry_out

DEFAULTS = {"learning_rate": 1e-3, "beta_1": 0.9, "beta_2": 0.999, "warmup_steps": 0}


def sampler(trials=12, users=None, fixed=()):
    return Sampler(space_of((1e-4, 0.1), DEFAULTS, trials, users or {}, fixed), trials, DEFAULTS)


def protocol(names="a", seeds=None, objective=None, current=None, **options):
    samplers = {x: Sampler({}, 0, {}) if x == current else sampler(**options) for x in names}
    return Racing(samplers, objective or Objective(), seeds, current)


def bowls(heights=None, best_rates=None, noise=0.0, salt=0):
    """Each contender's loss is a bowl over its rates, times its split's luck and its own."""

    def loss(name, trial):
        rate = trial.tuned.get("learning_rate", 1e-3)
        distance = math.log(rate / (best_rates or {}).get(name, 4e-3))
        split = np.random.default_rng([salt, trial.seed]).normal(0, 0.3)
        own = np.random.default_rng([salt, zlib.crc32(repr((name, trial.seed, rate)).encode())])
        height = (heights or {}).get(name, 1) * (1 + 0.1 * distance**2)
        return height * math.exp(split + own.normal(0, noise))

    return loss


def compared(racing, loss, runs=None, finished=True):
    runs = carry_out(racing, [FormulaWorker(loss)]) if runs is None else runs
    metric, maximize = racing.objective.metric, racing.objective.maximize
    names = list(racing.samplers)
    study = Study(
        "",
        "",
        1,
        12,
        racing.seeds,
        names,
        "auc",
        "",
        metric,
        maximize,
        True,
        racing.current,
        finished,
    )
    return Comparison(study, runs)


def column(comparison, name):
    return {row["contender"]: row[name] for row in comparison.rows}


def test_rates_are_evenly_spaced_and_the_first_few_span_them():
    rates = [point["learning_rate"] for point in sampler().points]
    np.testing.assert_allclose(np.diff(np.log10(sorted(rates))), 0.25, atol=0.005)
    assert len(rates) == 12 and max(rates[:3]) / min(rates[:3]) > 30


def test_larger_budgets_tune_more_but_never_what_was_given():
    assert set(sampler(24).points[0]) == {"learning_rate"}
    assert set(sampler(25).points[0]) == {"learning_rate", "beta_1", "beta_2", "weight_decay"}
    assert set(sampler(25, fixed={"beta_2", "weight_decay"}).points[0]) == {
        "learning_rate",
        "beta_1",
    }
    assert sampler(fixed={"learning_rate"}).points == []


def test_users_give_their_own_space():
    users = {"learning_rate": (1e-3, 1e-2), "beta_1": (0.5, 0.6), "warmup_steps": (0, 50)}
    for point in sampler(users=users | {"rho": (0.1, 0.2)}).points:
        assert point.keys() == users.keys() and type(point["warmup_steps"]) is int
        assert all(low <= point[name] <= high for name, (low, high) in users.items())


def test_the_favourites_rates_are_found_before_the_others_get_a_run():
    worker = FormulaWorker(bowls(best_rates={"b": 1e-3}))
    carry_out(protocol("abcde"), [worker])
    before = worker.trained[: [name for name, _ in worker.trained].index("d")]
    rates = {(name, trial.tuned.get("learning_rate")) for name, trial in before}
    assert {("a", 0.00422), ("b", 0.00133)} <= rates and len(before) < 18
    screened = collections.Counter((k, repr(x.tuned)) for k, x in worker.trained if x.seed == 0)
    assert set(screened.values()) == {1} and sum(k == "e" for k, _ in screened) == 13


def test_no_rate_is_screened_above_two_that_collapsed():
    def loss(name, trial):
        return (
            9.0
            if trial.tuned.get("learning_rate", 0) > 1e-3
            else bowls(None, {"d": 5e-4})(name, trial)
        )

    worker = FormulaWorker(loss)
    carry_out(protocol("abcd"), [worker])
    screened = [
        x.tuned.get("learning_rate", 0) for k, x in worker.trained if (k, x.seed) == ("d", 0)
    ]
    assert (
        sum(rate > 1e-3 for rate in screened) <= 4
        and sum(0 < rate < 1e-3 for rate in screened) == 4
    )


def test_clear_losers_stop_early_and_close_ones_go_on():
    found = compared(protocol("abcd"), bowls({"b": 1.015, "c": 1.035, "d": 2}, noise=0.02))
    assert column(found, "verdict") == {"a": "best", "b": "tied", "c": "undecided", "d": "worse"}
    assert column(found, "replicates") | {"b": 0} == {"a": 32, "b": 0, "c": 32, "d": 4}
    assert column(found, "val_loss")["d"] / column(found, "val_loss")["a"] == pytest.approx(
        2, rel=0.05
    )
    assert "b is as good. 32 replicates can't tell a from c." in found.verdict


@pytest.mark.parametrize("seeds", [1, 3, 5, 40])
def test_seeds_gives_every_contender_exactly_that_many(seeds):
    found = compared(protocol("abc", seeds), bowls({"b": 3, "c": math.inf}, noise=0.1))
    assert column(found, "replicates") == dict.fromkeys("abc", seeds)
    assert max(run.trial.seed for x in found.standings for run in x.runs) == seeds


@pytest.mark.parametrize("trials", [1, 2, 12, 25])
@pytest.mark.parametrize("best_rate", [1e-5, 3])
def test_a_best_rate_beyond_the_edge_is_followed_before_anyone_is_called_worse(best_rate, trials):
    found = compared(protocol("ab", trials=trials), bowls({"b": 0.7}, {"b": best_rate}))
    assert found.rows[0]["contender"] == "b" and found.rows[0]["edge"] is None
    assert found.rows[0]["tuned"]["learning_rate"] / best_rate == pytest.approx(1.25, abs=0.75)


def test_one_that_stays_at_the_edge_is_flagged_and_not_called_worse():
    found = compared(protocol("ab"), bowls(best_rates={"b": 1e9}))
    assert (found.rows[1]["edge"], found.rows[1]["verdict"]) == ("high", "undecided")
    assert "b: the best rate is the highest" in found.caveats[0]


def test_a_contender_that_diverges_at_every_screened_rate_goes_lower():
    def loss(_, trial):
        return math.inf if trial.tuned.get("learning_rate", 1) > 3e-5 else 1.0

    assert compared(protocol(), loss).rows[0]["verdict"] == "best"


def test_the_defaults_can_win():
    found = compared(protocol(), bowls(best_rates={"a": 1e-3}))
    assert found.rows[0]["tuned"] == {} and found.verdict.startswith("a at 0.001 reached")


@given(st.integers(0, 10**6), st.sampled_from([None, 3, 9]), st.floats(0.01, 0.5))
def test_the_winner_is_behind_no_setting_on_the_replicates_that_they_share(salt, seeds, noise):
    found = compared(protocol("abc", seeds, trials=4), bowls({"c": 1.1}, noise=noise, salt=salt))
    for own in found.race.settings.values():
        assert not any(setting.is_ahead_of(found.best.setting) for setting in own)
    scores = [x for row in found.rows for x in (row["val_loss"], row["default_val_loss"])]
    assert min(scores) == scores[0]


def test_another_metric_decides_tuning_and_ranking():
    def loss(name, trial):
        return 9 - bowls({"b": 3})(name, trial)

    racing = protocol("ba", objective=Objective("auc", maximize=True), current="b")
    found = compared(racing, loss)
    assert found.verdict.startswith("a at 0.00422 raises your validation auc by")
    assert found.rows[0]["score"] == found.rows[0]["val_auc"] > found.current["score"]


@pytest.mark.parametrize(
    ("height", "noise", "verdict"),
    [
        (
            2,
            0,
            "a at 0.00422 lowers your validation loss by 50% (50 to 50%) against mine. "
            "b is as good.",
        ),
        (1.02, 0, "Keep mine: it is within 3% of the best, a at 0.00422. b is as good."),
        (0.5, 0, "Keep mine: it has the lowest validation loss"),
        (1.1, 0.3, "against mine. 32 replicates don't confirm that."),
        (math.inf, 0, ", and mine diverged."),
    ],
)
def test_the_verdict_leads_with_what_the_user_gains(height, noise, verdict):
    loss = bowls({"mine": height, "b": 1.01}, {"mine": 1e-3}, noise)
    found = compared(protocol(["mine", "a", "b"], current="mine"), loss)
    assert verdict in found.verdict
    keeps = found.verdict.startswith("Keep")
    assert keeps == (found.advised is found.users) == (found.paste_line is None)
    assert height == math.inf or found.current["replicates"] == found.rows[0]["replicates"]


def test_a_study_that_is_cut_anywhere_compares_like_with_like():
    racing, worker = protocol("abc"), FormulaWorker(bowls({"b": 0.8, "c": 1.2}, noise=0.01))
    runs = {(run.entry.name, repr(run.trial)): run for run in carry_out(racing, [worker])}
    in_order = [runs[name, repr(trial)] for name, trial in worker.trained]
    for count in range(len(in_order)):
        found = compared(racing, None, in_order[:count], finished=False)
        assert found.verdict.startswith("Unfinished" if count else "No contender has a result")
        assert "same command carries on" in found.caveats[0] and not found.errors
        assert count < 3 or found.best.entry.name == "b"


def test_an_error_ends_one_contender_only():
    found = compared(protocol("abc"), lambda name, _: 1 / (name != "b"))
    assert (list(found.errors), list(column(found, "verdict"))) == (["b"], ["a", "c"])


@pytest.mark.parametrize("count", [2, 3, 7])
def test_workers_change_no_result_and_each_contender_stays_with_one(count):
    workers = [FormulaWorker(bowls(noise=0.1)) for _ in range(count)]
    alone = compared(protocol("abcde"), bowls(noise=0.1))
    assert (
        compared(protocol("abcde"), None, carry_out(protocol("abcde"), workers)).to_json()
        == alone.to_json()
    )
    assert sorted(x for worker in workers for x in {name for name, _ in worker.trained}) == list(
        "abcde"
    )


def test_a_retired_worker_gets_nothing_while_another_is_left():
    retired, live = FormulaWorker(bowls()), FormulaWorker(bowls())
    retired.is_available = False
    runs = carry_out(protocol("ab"), [retired, live])
    assert (len(retired.trained), len(live.trained)) == (0, len(runs))
    assert carry_out(protocol("ab"), [retired]) == runs


def test_only_what_storage_lacks_is_trained():
    storage, worker = MemoryStorage(), FormulaWorker(bowls())
    carry_out(protocol("a", 4), [FormulaWorker(bowls())], storage)
    carry_out(protocol("ab", 5), [worker], storage)
    assert {trial.seed for name, trial in worker.trained if name == "a"} == {5}


class Overtaking(FormulaWorker):
    """Its first replicate ends only after the other worker has run five more trials."""

    def __init__(self, loss, other):
        super().__init__(loss)
        self.other = other

    def submit(self, contender, trial):
        done = super().submit(contender, trial)
        if sum(x.seed > 0 for _, x in self.trained) != 1:
            return done
        late = Future()

        def finish():
            while sum(x.seed > 0 for _, x in self.other.trained) < 5:
                time.sleep(0.001)
            late.set_result(done.result())

        threading.Thread(target=finish, daemon=True).start()
        return late


def test_a_worker_may_run_ahead_but_runs_are_stored_wave_by_wave():
    fast, storage, expected = FormulaWorker(bowls()), MemoryStorage(), MemoryStorage()
    carry_out(protocol("ab"), [Overtaking(bowls(), fast), fast], storage)
    carry_out(protocol("ab"), [FormulaWorker(bowls())], expected)
    stored = [[run.trial.seed for run in x.runs.values()] for x in (storage, expected)]
    assert stored[0] == stored[1]


def test_a_trial_that_is_handed_back_goes_to_another_worker():
    class GivesUp(FormulaWorker):
        def submit(self, contender, trial):
            self.is_available = False
            return driver.finished(None)

    found = carry_out(protocol("ab"), [GivesUp(bowls()), FormulaWorker(bowls())])
    assert found == carry_out(protocol("ab"), [FormulaWorker(bowls())])
