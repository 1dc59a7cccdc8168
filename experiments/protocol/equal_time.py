"""Giving each contender the steps that fit into the same time."""

import dataclasses

from ..records import Trial
from .allowance import History, Length
from .racing import Racing, Round

_SHARE, _FEWEST_STEPS = 1 / 32, 8


def ask(racing: Racing, reference: str, history: History) -> Round:
    """As `racing.ask`, where every fit takes as long as that of the `reference` contender.

    Each contender is timed on two short runs. They are stored like any other, so a study that
    resumes gives it the same steps.
    """
    timed = {k: [x for x in runs if x.trial.phase == "timing"] for k, runs in history.items()}
    working = [k for k, runs in history.items() if not any(x.result.error for x in runs)]
    if untimed := [name for name in working if not timed[name]]:
        return Round([[(name, _timing(racing, name, seed))] for name in untimed for seed in (0, 1)])
    # The faster run counts, since the first also pays for warming up.
    speeds = {
        name: max(x.result.summary["batches"] / x.result.train_seconds for x in timed[name])
        for name in working
    }
    reference = reference if reference in speeds else next(iter(speeds), reference)
    seconds = racing.lengths[reference].steps / speeds.get(reference, 1.0)
    steps = {name: max(1, round(seconds * speed)) for name, speed in speeds.items()}
    lengths = {k: Length(steps.get(k, x.steps), x.epoch) for k, x in racing.lengths.items()}
    asked = dataclasses.replace(racing, lengths=lengths).ask(history)
    waves = [[(k, _lasting(trial, lengths[k])) for k, trial in wave] for wave in asked.waves]
    return asked._replace(waves=waves)


def _timing(racing: Racing, name: str, seed: int) -> Trial:
    whole, sampler = racing.lengths[name].steps, racing.samplers[name]
    steps = min(whole, max(_FEWEST_STEPS, round(_SHARE * whole)))
    return Trial("timing", seed, (sampler.untuned or sampler.points)[0], steps)


def _lasting(trial: Trial, length: Length) -> Trial:
    return dataclasses.replace(trial, steps=trial.steps or length.steps)
