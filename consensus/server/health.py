"""Detects that a proxy withholds every reply."""

import logging
import math
import time

from consensus.core.errors import ConsensusError
from consensus.core.records import Record
from consensus.data.record_parser import parse_records
from consensus.pipeline.estimator import Estimator
from consensus.pipeline.provenance import SYSTEM_PROMPT_KEY
from consensus.policy.policy import Policy
from consensus.server.apis.base import Verdict

logger = logging.getLogger("consensus")

_PROBE_QUESTIONS = ("When does the museum open to visitors?", "Когда музей открывается для посетителей?")
"""English and other languages have different default judges, and a policy may be calibrated for either."""
_MAX_INITIAL_UNDECIDED, _MAX_UNDECIDED = 3, 10
_MIN_WITHHELD, _MAX_WITHHELD = 20, 1000
_FALSE_ALARM_PROBABILITY = 1e-6
_EXPIRY_SECONDS = 60
"""A load balancer stops sending requests to an unhealthy service, which could then never recover."""


class WithholdingMonitor:
    """Tracks the runs of consecutive replies that were withheld, and of those that the policy could not decide."""

    def __init__(self, estimator: Estimator, policy: Policy) -> None:
        self._configuration_failure = _find_configuration_failure(estimator, policy)
        if self._configuration_failure:
            logger.error(f"every reply will be withheld: {self._configuration_failure}")
        self._withheld_count = self._undecided_count = 0
        self._max_withheld, self._max_undecided = _compute_max_withheld(policy), _MAX_INITIAL_UNDECIDED
        self._last_verdict_time = 0.0

    def add_verdict(self, verdict: Verdict) -> None:
        had_failure, self._last_verdict_time = self.get_failure() is not None, time.monotonic()
        self._withheld_count = 0 if verdict["decision"] == "answer" else self._withheld_count + 1
        if verdict["decision"] is None:
            self._undecided_count += 1
        else:
            self._undecided_count, self._max_undecided = 0, _MAX_UNDECIDED
        if not had_failure and (failure := self.get_failure()):
            # The cause may quote a request, so it is not in the unauthenticated /health response.
            cause = verdict.get("undecided") or verdict.get("unscored") or "the policy abstained"
            logger.error(f"{failure}; the cause for the last one: {cause}")

    def get_failure(self) -> str | None:
        """Return why the proxy is unhealthy, or None if it is healthy."""
        if self._configuration_failure:
            return f"every reply is withheld: {self._configuration_failure}"
        if time.monotonic() - self._last_verdict_time > _EXPIRY_SECONDS:
            return None
        if self._undecided_count >= self._max_undecided:
            return f"the last {self._undecided_count:,} replies were withheld without a decision"
        if self._withheld_count >= self._max_withheld:
            return f"the last {self._withheld_count:,} replies were withheld"
        return None


def _compute_max_withheld(policy: Policy) -> int:
    """Return the length of a run of abstentions that is improbable at the policy's calibrated coverage."""
    groups = policy.groups.values()
    coverage = sum(group.coverage * group.rows for group in groups) / sum(group.rows for group in groups)
    run_length = math.log(_FALSE_ALARM_PROBABILITY) / math.log1p(-min(max(coverage, 1e-6), 1 - 1e-6))
    return min(max(math.ceil(run_length), _MIN_WITHHELD), _MAX_WITHHELD)


def _find_configuration_failure(estimator: Estimator, policy: Policy) -> str | None:
    """Return why `policy` can accept no proxied reply, whatever the request, or None if it can accept some."""
    if all(group.threshold is None for group in policy.groups.values()):
        return "the policy has no threshold; calibrate again with more labels or another rule"
    failures = []
    for question in _PROBE_QUESTIONS:
        row = {"messages": [{"role": "user", "content": question}], "context": question, "response": question}
        try:
            if _matches_policy(estimator, *parse_records([row], estimator.settings)):
                return None
        except ConsensusError as error:
            failures.append(str(error))
    return next(iter(failures), None)


def _matches_policy(estimator: Estimator, record: Record) -> bool:
    assert estimator.planner.decision_stage
    provenance = estimator.predict_provenance(record)
    provenance.pop(SYSTEM_PROMPT_KEY, None)  # Each request has its own.
    return estimator.planner.decision_stage.check_provenance(provenance)
