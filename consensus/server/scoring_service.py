"""The transport-independent scoring service: validation, queue limit, timeout and cache."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from consensus.core.config import MAX_K
from consensus.core.errors import ConsensusError, format_count, truncate_text
from consensus.core.records import Record, compute_digest, is_scored, replace
from consensus.core.request_context import RequestContext
from consensus.data.record_parser import parse_records
from consensus.pipeline.estimator import Estimator
from consensus.pipeline.model_pool import ResourceRequirements
from consensus.pipeline.tasks import TablePolicyTask
from consensus.semantics.judges.nli import NLIJudge
from consensus.server.cache import ScoreCache
from consensus.server.metrics import ServerMetrics
from consensus.server.request_log import RequestLog

logger = logging.getLogger("consensus")


@dataclass(frozen=True)
class ServerLimits:
    max_body_bytes: int = 2**20
    max_k: int = 64
    """The maximum number of samples that a row may request or supply."""
    max_queue_rows: int = 1024
    timeout_seconds: float = 120
    cache_capacity: int = 0
    max_chat_bytes: int = 2**25
    """The body limit for chat requests, which may contain images."""


class BadRequestError(ConsensusError):
    pass


class QueueFullError(ConsensusError):
    pass


class ScoringService:
    """Base class that scores requests and records the results in the metrics and the request log."""

    def __init__(self, limits: ServerLimits, log_path: Path | None) -> None:
        self.limits, self._log, self._queued_row_count = limits, RequestLog(log_path) if log_path else None, 0
        self.metrics = ServerMetrics(lambda: self._queued_row_count)

    async def score_rows(self, rows: Sequence[Any], trace: Mapping[str, str]) -> list[Record]:
        """Score `rows`. Raises before any work if they are invalid or the queue is full, and on timeout."""
        raise NotImplementedError

    def check_health(self) -> None:
        """Raise `ConsensusError` if no request can be scored until the service is restarted."""

    def log_records(self, records: list[Record]) -> list[Record]:
        """Count and log `records`, and return them with their logged ids. A failed write does not fail the request."""
        self.metrics.count_rows(records)
        if self._log:
            records = self._log.assign_unique_ids(records)
            try:
                self._log.append_records(records)
            except OSError as error:
                logger.error(f"cannot write {format_count(len(records))} to the log: {error}")
                self.metrics.unlogged_rows.inc(len(records))
        return records


class TableScoringService(ScoringService):
    """Applies a policy to rows that supply their own confidences. It uses no model, and so has no queue."""

    def __init__(self, task: TablePolicyTask, limits: ServerLimits, log_path: Path | None = None) -> None:
        super().__init__(limits, log_path)
        self._task = task

    async def score_rows(self, rows: Sequence[Any], trace: Mapping[str, str]) -> list[Record]:
        try:
            records = parse_records(rows, self._task.settings, needs_question=False)
            self._task.validate_inputs(records)
        except ConsensusError as error:
            raise BadRequestError(str(error)) from error
        return self.log_records(next(self._task.score_batches([records]))) if records else []


class EstimatorScoringService(ScoringService):
    def __init__(self, estimator: Estimator, limits: ServerLimits, log_path: Path | None = None) -> None:
        if not estimator.settings.k <= limits.max_k <= MAX_K:
            raise ConsensusError(f"--max-k must be from k ({estimator.settings.k}) to {MAX_K}, got {limits.max_k}")
        super().__init__(limits, log_path)
        self.estimator = estimator
        self._get_estimator_for_k = cache(lambda k: estimator if k == estimator.settings.k else estimator.varied(k=k))
        self._cache = ScoreCache(limits.cache_capacity)
        # Load every model up front, so that no request waits for one and an invalid name fails at start-up.
        is_remote = estimator.model_pool.selected_backend.is_remote
        self._batch_size = estimator.load_models(
            ResourceRequirements(
                # Loading a remote backend samples from its server, which checking a reply against a context never does.
                needs_self_evaluation=not is_remote or estimator.max_extra_completions > 0,
                needs_judge=True,
                needs_grader=False,
                needs_second_model=True,
                needs_feature_extractor=True,
            )
        )
        if isinstance(judge := estimator.model_pool.judge, NLIJudge):
            judge.warm_up()
        self._thread_pool = ThreadPoolExecutor(limits.max_queue_rows) if is_remote else None
        estimator.validate_policy()

    def check_health(self) -> None:
        self.estimator.model_pool.check_health()

    async def score_rows(self, rows: Sequence[Any], trace: Mapping[str, str]) -> list[Record]:
        try:
            estimator, records = self._parse_rows(rows)
        except ConsensusError as error:
            raise BadRequestError(str(error)) from error
        return self.log_records(await self.score_records(estimator, records, trace))

    async def score_records(
        self, estimator: Estimator, records: Sequence[Record], trace: Mapping[str, str]
    ) -> list[Record]:
        settings = estimator.settings
        keys = [
            self._cache.compute_key(record, (settings.model, settings.k, settings.policy is None)) for record in records
        ]
        cached_records = list(map(self._cache.get_record, keys, records, strict=True))
        uncached_records = [record for record, cached in zip(records, cached_records, strict=True) if not cached]
        if self._queued_row_count + len(uncached_records) > self.limits.max_queue_rows:
            raise QueueFullError(f"the queue is full ({self.limits.max_queue_rows:,} rows); try again shortly")
        self._queued_row_count += len(uncached_records)
        try:
            async with asyncio.timeout(self.limits.timeout_seconds):
                new_results = iter(
                    await asyncio.wrap_future(self._submit_records(estimator, uncached_records, trace))
                    if uncached_records
                    else ()
                )
        finally:
            self._queued_row_count -= len(uncached_records)
        scored = [cached or next(new_results) for cached in cached_records]
        for key, record in zip(keys, scored, strict=True):
            self._cache.put_record(key, record)
        return scored

    def _submit_records(
        self, estimator: Estimator, records: Sequence[Record], trace: Mapping[str, str]
    ) -> Future[list[Record]]:
        """Submit `records`. Local models batch requests; remote ones use threads to avoid head-of-line blocking."""
        if self._thread_pool:
            call = RequestContext(time.monotonic() + self.limits.timeout_seconds, trace)
            return self._thread_pool.submit(estimator.score_request, call, records)
        return estimator.submit_records(records, self._batch_size)

    def _parse_rows(self, rows: Sequence[Any]) -> tuple[Estimator, list[Record]]:
        """Parse `rows`. A request can override only the setting `k`; other keys are pass-through columns."""
        requested_ks = [row["k"] for row in rows if isinstance(row, Mapping) and row.get("k") is not None]
        if any(type(k) is not int or k != requested_ks[0] or not 2 <= k <= self.limits.max_k for k in requested_ks):
            raise ConsensusError(
                f"k must be the same integer in [2, {self.limits.max_k}] for every row, got "
                f"{truncate_text(str(requested_ks))}"
            )
        estimator = self._get_estimator_for_k(requested_ks[0]) if requested_ks else self.estimator
        records = parse_records(rows, estimator.settings)
        if any(len(record.samples or ()) > self.limits.max_k for record in records):
            raise ConsensusError(f"samples may have at most {self.limits.max_k} items per row (--max-k)")
        estimator.validate_inputs(records)
        return estimator, [_disambiguate_id(record, row) for record, row in zip(records, rows, strict=True)]


def _disambiguate_id(record: Record, row: Any) -> Record:
    """Append a hash of the answer to a default id, so that two answers to one question get distinct ids."""
    if record.answer is None or not isinstance(row, Mapping) or row.get("id") is not None or is_scored(row):
        return record
    return replace(record, id=f"{record.id}-{compute_digest(record.answer) % 2**32:08x}")
