"""Validated options of `calibrate`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.data.grouping import to_group_name
from consensus.policy.schema import ThresholdRule

CALIBRATORS = ("temperature", "platt", "isotonic", "combination")
DEFAULT_GROUP_KEY = "*"
"""The `max_risk` key that matches every group without its own limit."""


@dataclass(frozen=True, kw_only=True)
class CalibrationConfig:
    """`consensus.calibrate` documents the fields."""

    method: str | None = None
    preferred: str | None = None
    """The score to use if `method` is unset and no combination is better."""
    calibrator: str | None = None
    objective: Literal["log_loss", "ece"] = "log_loss"
    by: str | None = None
    max_risk: float | Mapping[str, float] | None = None
    delta: float = 0.05
    error_cost: float | None = None
    deferral_cost: float | None = None
    coverage: float | None = None
    threshold: float | None = None
    agree: str | None = None
    early_stop: bool = False
    bins: int = 15
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method in CALIBRATORS and self.calibrator is None:  # `method` also accepts a calibrator name.
            object.__setattr__(self, "calibrator", self.method)
            object.__setattr__(self, "method", None)
        if self.calibrator not in (None, *CALIBRATORS):
            raise ConsensusError(f"calibrator must be one of {', '.join(CALIBRATORS)}, got {self.calibrator!r}")
        if self.objective not in ("log_loss", "ece"):
            raise ConsensusError(f"objective must be log_loss or ece, got {self.objective!r}")
        for name, value in [("delta", self.delta), *(("max_risk", limit) for limit in self._limits.values())]:
            if not 0 < value < 1:
                raise ConsensusError(f"{name} must be in (0, 1), got {value:g}")
        if self.max_risk is not None and not self._limits:
            raise ConsensusError(f"max_risk must have at least one group, got {self.max_risk}")
        if self._limits.keys() - {DEFAULT_GROUP_KEY} and not self.by:
            raise ConsensusError("a per-group max_risk requires --by, the column of group names")
        if self.coverage is not None and not 0 < self.coverage <= 1:
            raise ConsensusError(f"coverage must be in (0, 1], got {self.coverage}")
        costs = (self.error_cost, self.deferral_cost)
        if costs != (None, None) and not all(cost is not None and 0 < cost < float("inf") for cost in costs):
            raise ConsensusError(f"--error-cost and --deferral-cost must both be positive and finite, got {costs}")
        rule_fields = ("max_risk", "error_cost", "coverage", "threshold", "agree")
        if len(flags := [f"--{name.replace('_', '-')}" for name in rule_fields if getattr(self, name) is not None]) > 1:
            raise ConsensusError(f"{' and '.join(flags)} are mutually exclusive; choose one")
        if self.calibrator == "combination" and (self.method or self.agree or self.early_stop):
            raise ConsensusError("--calibrator combination uses all scores; omit --method, --agree and --early-stop")
        _ = self.rule

    @property
    def _limits(self) -> dict[str, float]:
        if isinstance(self.max_risk, Mapping):
            return {to_group_name(name): limit for name, limit in self.max_risk.items()}
        return {} if self.max_risk is None else {DEFAULT_GROUP_KEY: self.max_risk}

    def get_group_limits(self, groups: Collection[str]) -> dict[str, float] | None:
        """Return the risk limit of each group, or None if there are no per-group limits."""
        named = self._limits.keys() - {DEFAULT_GROUP_KEY}
        for unknown in named - set(groups):
            raise ConsensusError(f"{self.by} has no group {unknown!r}{format_suggestion(unknown, list(groups))}")
        for name in set(groups) - named if named and DEFAULT_GROUP_KEY not in self._limits else ():
            raise ConsensusError(f"max_risk has no risk limit for the group {name!r}; add one, or a default limit")
        return {name: self._limits[name if name in named else DEFAULT_GROUP_KEY] for name in groups} if named else None

    @property
    def votes(self) -> tuple[int, int] | None:
        if self.agree is None:
            return None
        parts = re.fullmatch(r"(\d{1,4}) ?(?:/|of) ?(\d{1,4})", self.agree)
        if not parts or not 0 < int(parts[1]) <= int(parts[2]):
            raise ConsensusError(f"--agree must be M/K with 0 < M <= K, like 4/5, got {self.agree!r}")
        return int(parts[1]), int(parts[2])

    @property
    def rule(self) -> ThresholdRule:
        if self.max_risk is not None:
            return ThresholdRule("risk", max_risk=max(self._limits.values()), delta=self.delta)
        if self.error_cost is not None:
            return ThresholdRule("cost", error_cost=self.error_cost, deferral_cost=self.deferral_cost)
        if self.coverage is not None:
            return ThresholdRule("coverage", coverage=self.coverage)
        if self.votes:
            return ThresholdRule("fixed", threshold=self.votes[0] / self.votes[1])
        return ThresholdRule("none") if self.threshold is None else ThresholdRule("fixed", threshold=self.threshold)
