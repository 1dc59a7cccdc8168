"""Which trials a contender gets, and running them on whatever lanes there are."""

import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from .contenders import Contender
from .records import Ledger
from .search import Search
from .trials import Entry, Result, Run, Study, Trial, digest
from .workers import Lane

Plan = Generator[Trial, Result, None]
TUNING_SEED = 0


def plan(search: Search, seeds: int) -> Plan:
    """Tune on one seed, then run the choice and the defaults on fresh seeds that all share."""
    for _ in range(search.trials):
        point = search.propose()
        result = yield Trial("tune", TUNING_SEED, point)
        search.record(point, result.score)
    for seed in range(1, seeds + 1):
        yield Trial("final", seed, search.best())
    for seed in range(1, seeds + 1):
        yield Trial("default", seed, {})


def single(trial: Trial) -> Plan:
    yield trial


@dataclasses.dataclass
class Campaign:
    """One contender's way through its plan."""

    contender: Contender
    entry: Entry
    plan: Plan
    inputs: str
    runs: list[Run] = dataclasses.field(default_factory=list)

    def next_run(self) -> Run | None:
        """The next trial, as a run without a result. An error ends the campaign."""
        last = self.runs[-1].result if self.runs else None
        if last and last.error:
            return None
        try:
            trial = self.plan.send(last) if last else next(self.plan)
        except StopIteration:
            return None
        key = digest(self.inputs, self.entry.key, self.contender.epochs, dataclasses.asdict(trial))
        return Run(key, self.entry, trial, Result(), self.contender.code(trial.settings))


def carry_out(
    campaigns: Iterable[Campaign],
    lanes: list[Lane],
    ledger: Ledger,
    study: Study,
    on_run: Callable[[Run, bool], None],
) -> None:
    """A lane keeps a contender to its end, so that it compiles once. Only this process logs."""
    waiting, idle = deque(campaigns), list(lanes)
    busy: dict[Future[Result], tuple[Lane, Campaign, Run]] = {}

    def advance(lane: Lane, campaign: Campaign) -> None:
        while wanted := campaign.next_run():
            if not (found := ledger.find(study, wanted)):
                busy[lane.submit(campaign.contender, wanted.trial)] = lane, campaign, wanted
                return
            campaign.runs.append(found)
            on_run(found, True)
        idle.append(lane)

    while waiting or busy:
        while waiting and idle:
            advance(idle.pop(), waiting.popleft())
        for future in wait(busy, return_when=FIRST_COMPLETED).done:
            lane, campaign, wanted = busy.pop(future)
            run = ledger.add(study, dataclasses.replace(wanted, result=future.result()))
            campaign.runs.append(run)
            on_run(run, False)
            if lane.retired and (busy or idle):
                # Two contenders that shared a surviving worker would compile at every turn.
                waiting.appendleft(campaign)
            else:
                advance(lane, campaign)
