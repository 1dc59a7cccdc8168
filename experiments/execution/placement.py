"""Which worker gets which trial. A contender stays where it is compiled, unless moving pays."""

import collections
from collections.abc import Sequence


class Placement:
    def __init__(self) -> None:
        self._compiled_on: dict[str, set[object]] = collections.defaultdict(set)
        self._training: dict[str, float] = {}
        self._compiling: dict[str, float] = {}

    def note(self, contender: str, seconds: float, compiling: float) -> None:
        """What its latest trial took in all, and how much of that was compiling."""
        self._training[contender] = seconds - compiling
        if compiling:
            self._compiling[contender] = compiling

    def _seconds(self, contenders: Sequence[str]) -> float:
        return sum(self._training.get(name, 1.0) for name in contenders)

    def has_room(self, lookahead: float, queued: Sequence[str], waiting: Sequence[str]) -> bool:
        """A queue never holds more than is left for the others."""
        return not queued or self._seconds(queued) < min(lookahead, self._seconds(waiting))

    def choose(
        self, worker: object, waiting: Sequence[tuple[int, str]], available: Sequence[object]
    ) -> int | None:
        """The place among the `waiting` trials, each a wave and a contender, of its next one."""
        backlog = collections.Counter(name for _, name in waiting)
        own = {name for name in backlog if worker in self._compiled_on[name]}
        homeless = {name for name in backlog if self._compiled_on[name].isdisjoint(available)}
        if not (choices := own | homeless):
            # An idle worker takes the largest backlog, if half of it takes longer than compiling.
            gains = {
                name: count * self._training[name] / 2 - self._compiling[name]
                for name, count in backlog.items()
                if name in self._compiling
            }
            choices = (
                {max(gains, key=gains.__getitem__)} if max(gains.values(), default=0) > 0 else set()
            )
        ranked = [
            (wave, name not in own, i) for i, (wave, name) in enumerate(waiting) if name in choices
        ]
        if not ranked:
            return None
        place = min(ranked)[-1]
        self._compiled_on[waiting[place][1]].add(worker)
        return place
