"""Stored schema of a policy's threshold rule and groups."""

from typing import Literal

import msgspec

from consensus.stats.calibrators import Calibrator

ALL_ROWS_GROUP = "all"
"""The only group of a policy with one source and no `by`."""


class ThresholdRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """The criterion by which thresholds are selected."""

    kind: Literal["risk", "cost", "coverage", "fixed", "none"]
    max_risk: float | None = None
    delta: float | None = None
    error_cost: float | None = None
    deferral_cost: float | None = None
    coverage: float | None = None
    threshold: float | None = None
    max_risk_by: dict[str, float] | None = None
    """Per-group risk limits. If set, `max_risk` is their maximum."""

    def get_group_rule(self, name: str) -> ThresholdRule:
        limit = (self.max_risk_by or {}).get(name, self.max_risk)
        return msgspec.structs.replace(self, max_risk=limit, max_risk_by=None)


class PolicyGroup(msgspec.Struct, frozen=True):
    """A group's threshold and calibration statistics."""

    threshold: float | None
    """The minimum score to answer. If None, every row abstains."""
    labelled: int
    rows: int
    coverage: float
    quantiles: list[float]
    """Score quantiles, with -1 for a missing score: the reference distribution of the drift test."""
    answered: int = 0
    wrong: int = 0
    """Errors among the `answered` labeled rows, under out-of-fold thresholds."""
    labels_needed: int | None = None
    calibrator: Calibrator | None = None
    risk_interval: tuple[float, float] | None = None
    """The cluster-adjusted interval of `wrong / answered`; set only if questions repeat."""
