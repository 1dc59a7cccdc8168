"""A leaderboard in sentences."""

import math

from rich import filesize

from ..analysis.leaderboard import Leaderboard, Standing
from ..analysis.race import MARGIN
from ..records import FIXED_LENGTH, FRESH_STATISTICS

_SLOWER = 2


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds / 5) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    return filesize.decimal(int(count)) if math.isfinite(count) else "not measured"


def _listed(names: list[str], last: str) -> str:
    if len(names) > 4:
        return f"{len(names)} others"
    separator = "; " if any("," in name for name in names) else ", "
    return f" {last} ".join(filter(None, [separator.join(names[:-1]), names[-1]]))


def _setting(board: Leaderboard, standing: Standing) -> str:
    name, rate = standing.entry.name, standing.setting.rate
    is_stated = standing is board.users or "learning_rate=" in name or not isinstance(rate, float)
    return name if is_stated else f"{name} at {rate:g}"


def _share(x: float) -> str:
    return f"{100 * x:.0f}" if abs(x) >= 0.0995 else f"{100 * x:.1f}"


def _gain(board: Leaderboard) -> str:
    gain = board.gain
    assert gain is not None
    interval = f" ({_share(gain.low)} to {_share(gain.high)}%)" if gain.low > -10 else ""
    return f"{_share(gain.estimate)}%{interval}"


def _lead(board: Leaderboard, best: Standing) -> str:
    users, gain, noun = board.users, board.gain, f"validation {board.study.objective.metric}"
    name, score = _setting(board, best), f"{best.mean(board.score_name):.4g}"
    verb, most = ("raise", "highest") if board.study.maximize else ("lower", "lowest")
    if users is best:
        return f"Keep {name}: it has the {most} {noun} ({score})."
    if users and users is board.advised:
        return f"Keep {users.entry.name}: it is within {MARGIN:.0%} of the best, {name}."
    if users and gain:
        lead = f"{name} {verb}s your {noun} by {_gain(board)} against {users.entry.name}."
        shared = min(best.setting.replicates, users.setting.replicates)
        is_open = gain.low <= 0 and shared > 1
        return f"{lead} {counted(shared, 'replicate')} don't confirm that." if is_open else lead
    if len(board.standings) == 1:
        return f"{name} reached a {noun} of {score}."
    ending = f", and {users.entry.name} diverged." if users else "."
    return f"{name} has the {most} {noun} ({score}){ending}"


def _price(board: Leaderboard, best: Standing) -> list[str]:
    """If the winner is much slower: by how much, and what is cheaper."""
    reference = board.reference
    if board.advised is not best or not (
        reference and best.fit_seconds >= _SLOWER * reference.fit_seconds > 0
    ):
        return []
    times = f"{best.fit_seconds / reference.fit_seconds:.1f} times"
    price = f"A fit with {best.entry.name} takes {times} as long as with {reference.entry.name}."
    rivals = [x for x in board.standings if x.verdict in ("best", "tied", "undecided")]
    cheapest = min(rivals, key=lambda x: x.fit_seconds)
    if cheapest is best or cheapest.gap is None:
        return [price, "Every faster contender is worse."]
    share = f"{cheapest.fit_seconds / best.fit_seconds:.0%} of {best.entry.name}'s time"
    name, behind = _setting(board, cheapest), f"{_share(cheapest.gap.estimate)}% behind"
    return [
        price,
        f"The fastest that isn't shown to be worse is {name}: {behind}, in {share}.",
    ]


def cost_note(board: Leaderboard) -> str:
    """What a table's factors of time and state are factors of."""
    if (x := board.reference) is None:
        return ""
    cost = f"{x.fit_seconds:.2g} s" if x.fit_seconds < 90 else duration(x.fit_seconds)
    return (
        f"Time and state are against {x.entry.name}: {cost} for a fit, and {size(x.state_bytes)}."
    )


def _simpler(board: Leaderboard) -> list[str]:
    """What a baseline has to say against the network."""
    sentences, study = [], board.study
    for position, x in enumerate(board.rivals):
        score = x.means[board.score_name]
        scores = f"validation {study.ranks_by} {score:.4g}, against the network's {x.network:.4g}"
        if position == 0 and not board.has_learned:
            sentences.append(
                f"The network isn't shown to beat always predicting {x.name} ({scores}), so there "
                "is no optimizer to recommend."
            )
        elif position and x.verdict == "better":
            sentences.append(f"{x.name.capitalize()} beats the network ({scores}).")
        elif position and board.has_learned and (score > x.network) == study.maximize:
            sentences.append(f"{x.name.capitalize()} may beat the network ({scores}).")
    return sentences


def verdict(board: Leaderboard) -> str:
    if not board.missing:
        return _verdict(board)
    study = board.study
    winner = f", and {study.winner} was best by all of them" if study.winner else ""
    return (
        f"The store has lost {board.missing:,} of this study's {counted(study.runs, 'run')}"
        f"{winner}. Compare again to make them anew. By those that remain: {_verdict(board)}"
    )


def _verdict(board: Leaderboard) -> str:
    best, study = board.best, board.study
    if best is None:
        return (
            "No contender finished without diverging."
            if study.finished
            else "No contender has a result yet. That takes one whole fit, so allow more time."
        )
    if not board.has_learned:
        return ("" if study.finished else "Unfinished. So far: ") + " ".join(_simpler(board))
    rivals = [x for x in board.standings if x is not best and x is not board.users]
    tied, open_ = ([x.entry.name for x in rivals if x.verdict == v] for v in ("tied", "undecided"))
    sentences = [_lead(board, best)]
    if tied:
        sentences.append(f"{_listed(tied, 'and')} {'is' if len(tied) == 1 else 'are'} as good.")
    if best.setting.replicates == 1 and len(board.standings) > 1:
        sentences.append("That is from one run each, and not confirmed.")
    elif open_:
        most = max(x.setting.replicates for x in rivals if x.verdict == "undecided")
        evidence = counted(min(most, best.setting.replicates), "replicate")
        sentences.append(f"{evidence} can't tell {best.entry.name} from {_listed(open_, 'or')}.")
    if rivals and not (tied or open_):
        sentences.append("All other contenders are worse.")
    sentences += [*_price(board, best), *_simpler(board)]
    if not study.fresh_splits:
        sentences.append("This holds for this one validation set.")
    return ("" if study.finished else "Unfinished. So far: ") + " ".join(sentences)


def caveats(board: Leaderboard) -> list[str]:
    study, notes = board.study, []
    if not study.finished:
        waiting = len(study.contenders) - len(board.standings) - len(board.errors)
        command = "command" if study.is_proven else "command, with --resume,"
        note = f"This study is unfinished. The same {command} carries on, given more budget."
        notes.append(
            f"{note} It has yet to make a whole fit of {counted(waiting, 'contender')}."
            if waiting
            else note
        )
    notes += [
        f"{x.entry.name}: the best rate is the {x.edge}est that was tried, "
        "so a better one may lie beyond."
        for x in board.standings
        if x.edge and study.finished
    ]
    if board.best:
        curve, name = board.best.curves("val_loss").mean(0), board.best.entry.name
        if not board.rivals and curve[1:].min() < curve[-1] - 0.1 * abs(curve[-1]):
            notes.append(
                f"{name}: validation loss was over 10% lower in an earlier epoch. Try fewer epochs."
            )
        if FIXED_LENGTH in board.best.facts and board.best is not board.users:
            notes.append(
                f"{name}: its schedule has a fixed length. "
                "For other epochs or batches, change `steps=`."
            )
    if board.users and any(FRESH_STATISTICS in x.facts for x in board.standings):
        notes.append(
            "The contenders get fresh batch-norm statistics, as their code says. Your optimizer "
            "runs untouched, so part of a gain against it may come from those."
        )
    return notes


def timing(board: Leaderboard) -> str:
    is_shared = any("timing" in run.result.facts for x in board.standings for run in x.runs)
    return "Seconds were measured with trials running side by side." if is_shared else ""


def expectation(board: Leaderboard) -> str | None:
    """What one run of the best setting should score."""
    if not (board.best and board.has_learned):
        return None
    if not math.isfinite((row := board.rows[0])["score_high"]):
        return None
    return (
        f"One run of {board.best.entry.name} should give a validation {board.study.ranks_by} of "
        f"{row['score']:.3g}, and in 95% of runs {row['score_low']:.3g} to {row['score_high']:.3g}."
    )
