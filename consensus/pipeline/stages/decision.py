"""The decision stage: applies a policy to scored records."""

import dataclasses
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import FIELDS, Meta, Record, is_stopped_before_sampling, mark_failed, replace
from consensus.data.answer_sources import NO_SOURCE
from consensus.data.cells import make_column_parser
from consensus.data.score_table import RowMapping, ScoreTable, find_header
from consensus.data.score_table_builder import build_table_from_rows
from consensus.pipeline.provenance import (
    Provenance,
    find_closest_origin,
    format_version_key,
    read_provenance,
    require_matching_origin,
)
from consensus.policy.policy import Policy
from consensus.scores.registry import get_builtin_methods
from consensus.scores.subsampling import compute_token_score, has_secondary_claims
from consensus.stats.numerics import BoolArray

log = logging.getLogger("consensus")


class DecisionStage:
    def __init__(self, policy: Policy | str | Path) -> None:
        self.policy = policy = policy if isinstance(policy, Policy) else Policy.load(policy)
        if policy.rule.kind == "risk" and not policy.sources and len(models := policy.sampling_models) > 1:
            raise ConsensusError(
                f"the policy pools the models {', '.join(models)}, so its guarantee holds for none of them alone; "
                "calibrate again, which certifies each on its own rows"
            )
        self._has_warned = False
        self.stopping_counts = [bounds.samples for bounds in policy.stopping or ()]
        self._policy_meta = Meta(confidence_from="policy", policy=policy.fingerprint)
        # A policy of format 1 stores no score versions.
        built_in_inputs = [name for name in policy.inputs if name in get_builtin_methods() and not policy.is_for_tables]
        self._origins = [
            dict.fromkeys(map(format_version_key, built_in_inputs), 1) | origin for origin in policy.origins
        ]
        provenance_fields = {field: value for origin in self._origins for field, value in origin.items()}
        self.methods = [name for name in policy.inputs if format_version_key(name) in provenance_fields]
        self.versions = {field: provenance_fields[field] for field in map(format_version_key, self.methods)}
        self.columns = [name for name in policy.inputs if name not in (*self.methods, "raw_confidence")]
        """The policy's inputs that are read from the user's columns."""

    def check_provenance(self, provenance: Provenance) -> bool:
        """Raise on a provenance mismatch, but return False if only the row's language is new to the policy."""
        if "language" in provenance and find_closest_origin(self._origins, provenance)[1]:
            require_matching_origin(
                self._origins, {field: value for field, value in provenance.items() if field != "meaning"}
            )
            return False
        require_matching_origin(self._origins, provenance)
        return True

    def mask_uncovered(self, table: ScoreTable) -> ScoreTable:
        """Set the scores of rows in an uncalibrated language to NaN, so that those rows abstain."""
        if not table.has_records:
            self.check_provenance(read_provenance({}))
            return table
        is_known = np.ones(len(table), np.bool_)
        for index in np.flatnonzero(~table.failed & ~table.refused).tolist():
            is_known[index] = self.check_provenance(self._get_provenance(table.rows[index]))
        return _mask_scores(table, is_known)

    def select_covered_records(self, table: ScoreTable) -> tuple[ScoreTable, int]:
        """Return the rows that the policy applies to and the count of the others. Raises if no scored row matches."""
        is_selected = np.array([name != NO_SOURCE for name in self.policy.assign_groups(table)], np.bool_)
        is_known, first_error = np.ones(len(table), np.bool_), None
        if not table.has_records:
            self.check_provenance(read_provenance({}))
        for index in np.flatnonzero(~table.failed).tolist() if table.has_records else ():
            try:
                is_known[index] = self.check_provenance(self._get_provenance(table.rows[index]))
            except ConsensusError as error:
                is_selected[index], first_error = False, first_error or error
        if not is_selected.all() and not (is_selected & ~table.failed).any():
            raise first_error or ConsensusError(
                f"no row of {table.name} is from the policy's sources ({'; '.join(self.policy.sources)})"
            )
        return _mask_scores(table, is_known).select_rows(np.flatnonzero(is_selected)), int((~is_selected).sum())

    def _get_provenance(self, row: RowMapping) -> Provenance:
        return read_provenance(row["meta"], [name for name in self.methods if name in row["confidence_by"]])

    def require_columns(self, headers: Collection[str]) -> None:
        for name in self.columns:
            if find_header(headers, name) is None:
                raise ConsensusError(f"the policy reads your own score from the column {name!r}, which no row has")

    def apply_policy(self, records: Sequence[Record]) -> list[Record]:
        if self.columns and not self.policy.is_for_tables:
            parsers = {
                name: make_column_parser([_get_cell(record, name) for record in records]) for name in self.columns
            }
            records = [record if record.error else _add_column_scores(record, parsers) for record in records]
        verdicts = self.policy.apply(self.mask_uncovered(_to_score_table(records)))
        unmatched = (record for record, group in zip(records, verdicts.groups, strict=True) if group == NO_SOURCE)
        if not self._has_warned and (first := next((record for record in unmatched if not record.error), None)):
            self._has_warned = True
            log.warning(
                f"row {first.id} is not from the policy's sources ({'; '.join(self.policy.sources)}); it and any "
                "other such row abstain, with no confidence"
            )
        return [
            replace(
                record,
                confidence=None if math.isnan(confidence) else confidence,
                decision="answer" if answered else "abstain",
                meta=record.meta | self._policy_meta,
            )
            for record, confidence, answered in zip(
                records, verdicts.confidence.tolist(), verdicts.answered, strict=True
            )
        ]

    def should_stop(self, records: Sequence[Record]) -> list[bool]:
        """Return, for each partly sampled record, whether more samples are unlikely to change its decision."""
        table = self._get_group_columns(records)
        group_thresholds = {name: group.threshold for name, group in self.policy.groups.items()}
        # A row's source may be known only once it has been sampled. A NaN threshold never stops it.
        group_thresholds[NO_SOURCE] = math.nan
        row_thresholds = map(group_thresholds.get, self.policy.assign_groups(table))
        thresholds = np.array([math.inf if threshold is None else threshold for threshold in row_thresholds])
        sample_counts = np.array([len(record.samples or ()) for record in records])
        method = self.policy.inputs[0]
        running_scores = np.array(
            [r.confidence_by.get(method) if r.samples else compute_token_score(r) for r in records], np.float64
        )
        stop_mask = table.refused & ~table.failed
        for bounds in self.policy.stopping or ():
            stop_mask |= (sample_counts == bounds.samples) & bounds.should_stop(running_scores, thresholds)
        return [
            bool(is_stopped) and (r.refused or not has_secondary_claims(r.sentences))
            for is_stopped, r in zip(stop_mask, records, strict=True)
        ]

    def _get_group_columns(self, records: Sequence[Record]) -> ScoreTable:
        """Return a table without scores, with only the columns that determine each record's source and group."""
        fields = ["meta", "confidence_by", *filter(None, [find_header(FIELDS, self.policy.by or "")])]
        rows = [{name: getattr(record, name) for name in fields} | record.extra for record in records]
        refused, failed = np.array([(r.refused, bool(r.error)) for r in records], np.bool_).reshape(-1, 2).T
        return ScoreTable("the input", {}, np.full(len(records), np.nan), refused, failed, rows=rows)

    def can_skip_sampling(self, record: Record) -> bool:
        """Return whether a stored row stopped before its first sample, and would under this policy too."""
        return is_stopped_before_sampling(record.meta) and 0 in self.stopping_counts and self.should_stop([record])[0]


def _mask_scores(table: ScoreTable, is_known: BoolArray) -> ScoreTable:
    scores = {name: np.where(is_known, values, np.nan) for name, values in table.scores.items()}
    return dataclasses.replace(table, scores=scores)


def _get_cell(record: Record, column: str) -> Any:
    return record.extra.get(find_header(record.extra, column) or "")


def _add_column_scores(record: Record, parsers: Mapping[str, Callable[[Any, str], float]]) -> Record:
    try:
        values = {name: parse(_get_cell(record, name), name) for name, parse in parsers.items()}
    except RowError as error:
        return mark_failed(record, str(error))
    scores = {name: value if math.isfinite(value) else None for name, value in values.items()}
    return replace(record, confidence_by=record.confidence_by | scores)


def _to_score_table(records: Sequence[Record]) -> ScoreTable:
    # A confidence from an earlier policy must not be used as an input.
    rows = [record.to_dict() | {"confidence": None} for record in records]
    return build_table_from_rows("the input", rows, [f"row {record.id}" for record in records], {})
