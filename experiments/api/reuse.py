"""Which earlier runs a study may use: those that are proven to fit, or that the user vouches for.

The runs of one attempt share a key, which is a fingerprint and a suffix. Starting afresh takes a
new suffix, and so deletes nothing.
"""

import uuid
import warnings

from ..records import Identity
from ..report.wording import counted
from ..storage.client import Client

_FIRST_ATTEMPT = "000000"


class Reuse:
    """Gives the keys of a study's problem and of its contenders.

    Attributes:
        is_proven: Whether the same command, without `resume`, would use all of this study's runs.
    """

    def __init__(self, store: Client, experiment: str, fresh: bool, resume: bool) -> None:
        self._store, self._experiment, self._fresh, self._resume = store, experiment, fresh, resume
        self.is_proven = True

    def problem_key(self, identity: Identity) -> str:
        key, has_runs = self._key("kopt.inputs", identity, self._fresh, "")
        if self._resume and not has_runs:
            message = "There is nothing to resume: no earlier run has these data and this model."
            warnings.warn(message, stacklevel=2)
        return key

    def contender_key(self, identity: Identity, problem_key: str) -> str:
        # A study's 200 keys must fit into one of MLflow's tags.
        short = Identity(identity.digest[:10], identity.unproven)
        within = f" and tags.`kopt.inputs` = '{problem_key}'"
        return self._key("kopt.contender", short, False, within)[0]

    def _key(self, tag: str, identity: Identity, fresh: bool, within: str) -> tuple[str, bool]:
        """The key, and whether runs have it already."""
        self.is_proven &= identity.unproven is None
        finished = f"attributes.status = 'FINISHED'{within} and tags.`{tag}`"
        latest = self._store.latest_run(self._experiment, f"{finished} LIKE '{identity.digest}%'")
        new = identity.digest + uuid.uuid4().hex[: len(_FIRST_ATTEMPT)]
        if latest is None:
            return new if identity.unproven else identity.digest + _FIRST_ATTEMPT, False
        key = latest.data.tags[tag]
        if not fresh and (self._resume or not identity.unproven):
            return key, True
        if not fresh:
            runs = self._store.runs(self._experiment, f"{finished} = '{key}'")
            count = counted(len({x.data.tags["kopt.trial"] for x in runs}), "earlier run")
            warnings.warn(
                f"kopt starts afresh instead of using {count}, since it can't tell whether this "
                f"has changed: {identity.unproven}. If it hasn't, --resume (resume=True) uses "
                "them.",
                stacklevel=2,
            )
        return new, False
