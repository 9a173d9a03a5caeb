"""Scores a proxied response and builds its verdict."""

import logging
import secrets
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from consensus.core.errors import ConsensusError, RowError
from consensus.core.openai_protocol import extract_message_text, extract_reply_text
from consensus.core.records import FORMAT, Meta, Record, mark_failed, replace
from consensus.core.tool_calls import is_tool_call
from consensus.core.wire_json import replace_unpaired_surrogates
from consensus.data.record_parser import parse_records
from consensus.pipeline.estimator import Estimator
from consensus.semantics.claims.conversation import list_evidence_sources
from consensus.server.apis.base import ModelApi, Verdict
from consensus.server.scoring_service import EstimatorScoringService
from consensus.server.tracing import VerdictTracer

logger = logging.getLogger("consensus")

_ESTIMATOR_CACHE_SIZE = 32
_INPUT_COLUMNS = ("input_messages", "input_context", "input_answer")
_HIDDEN_REASON = "the reply could not be scored; the cause is on the service's standard error"


class ProxiedRequest(NamedTuple):
    id: str
    """The id of the record and of the verdict."""
    api: ModelApi
    body: Mapping[str, Any]
    """As it is sent upstream, apart from the service's defaults."""
    context: str | list[Any] | None
    trace: Mapping[str, str]


def generate_id() -> str:
    return secrets.token_hex(12)


def build_unscored_verdict(row_id: str, reason: str) -> Verdict:
    fields = {"id": row_id, "confidence": None, "decision": None, "sentences": None}
    return fields | {"checked_against": [], "unscored": reason}


class ReplyScorer:
    def __init__(self, service: EstimatorScoringService, tracer: VerdictTracer, can_withhold: bool) -> None:
        self._service, self._estimator, self._tracer = service, service.estimator, tracer
        self._can_withhold = can_withhold
        self._get_estimator = lru_cache(_ESTIMATOR_CACHE_SIZE)(self._estimator.copy_for_model)
        # Only some callers ask for them, and the confidence must be on one scale for all.
        self._reads_logprobs = self._estimator.uses_answer_logprobs

    async def judge_reply(self, request: ProxiedRequest, reply: Any, failure: str | None = None) -> Verdict:
        """Score, log and trace a reply. It never raises, since the caller still needs the reply.

        Args:
            request: The caller's request.
            reply: The response body, in whatever shape the server sent it.
            failure: Why `reply` is incomplete, if it is. It is then logged with this error and not scored.

        Returns:
            The reply's `consensus` field.
        """
        record, undecided_reason = Record(id=request.id, question="", meta=Meta(format=FORMAT)), None
        start_time_ns, public_reason = time.time_ns(), failure
        try:
            record = self._read_record(request, replace_unpaired_surrogates(reply), failure)
            if not record.error:
                estimator, undecided_reason = self._select_estimator(record, request.body)
                [record] = await self._service.score_records(estimator, [record], request.trace)
        except TimeoutError:
            public_reason = f"scoring took over {self._service.limits.timeout_seconds:g} seconds"
            record = mark_failed(record, public_reason, retryable=True)
        except ConsensusError as error:
            record = mark_failed(record, str(error), retryable=True)
        except Exception as error:
            logger.exception("scoring failed")
            record = mark_failed(record, f"scoring failed with {type(error).__name__}")
        self._service.log_records([record])
        # Unscored and undecided replies are withheld too; otherwise a client could bypass the policy.
        is_withheld = self._can_withhold and (bool(record.error) or record.decision != "answer")
        attributes = {
            "http.route": f"/v1{request.api.path}",
            "gen_ai.response.id": reply["id"] if isinstance(reply, dict) and isinstance(reply.get("id"), str) else None,
            "consensus.withheld": is_withheld,
            "consensus.undecided": undecided_reason,
        }
        self._tracer.export_verdict(record, request.trace, start_time_ns, attributes)
        if is_withheld and record.error and record.error != public_reason:  # Any other message may quote the reply.
            logger.warning(f"the reply {record.id} is withheld, since it could not be scored: {record.error}")
            record = replace(record, error=_HIDDEN_REASON)
        verdict = _build_verdict(record, undecided_reason)
        return verdict | {"sentences": None, "withheld": True} if is_withheld else verdict

    def _read_record(self, request: ProxiedRequest, reply: Any, failure: str | None) -> Record:
        """Build the record. If parsing fails, its `input_` columns keep the request and response text."""
        try:
            body = request.api.convert_request(request.body)
        except RowError as request_error:
            body = {**request.body, "messages": request.body.get("messages", request.body.get("input"))}
            failure = failure or str(request_error)
        choice, answer, error = reply, None, None
        try:
            choices = request.api.convert_response(reply).get("choices")
            choice = choices[0] if choices and isinstance(choices, list) else reply
            answer = extract_message_text(choice.get("message") or {})
            if not extract_reply_text(choice):
                error = RowError("the reply has no content")
        except RowError as reply_error:
            error = reply_error
        except AttributeError, LookupError, TypeError:
            error = RowError("the reply is not in the shape of the chat API")
        # Only the first choice is scored. The others used the client's sampling settings, so they are not samples.
        logprobs = choice.get("logprobs") if self._reads_logprobs and not error else None
        message = {"content": answer, "tool_results": None if error else choice["message"].get("tool_results")}
        response = {"choices": [{"message": message, "logprobs": logprobs}]}
        row = {"id": request.id, "request": body, "messages": body.get("messages"), "response": response}
        if not is_tool_call(answer or ""):
            row["context"] = request.context
        [record] = parse_records([row], self._estimator.settings)
        columns = {name: value for name, value in record.extra.items() if name in _INPUT_COLUMNS}
        if error and not answer:
            columns["input_answer"] = choice
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        columns |= {f"metadata_{name}": value for name, value in metadata.items()}
        record = replace(record, extra={"model": body.get("model"), **columns})
        if failure:
            return mark_failed(record, failure)
        return mark_failed(record, str(error)) if error else record

    def _select_estimator(self, record: Record, body: Mapping[str, Any]) -> tuple[Estimator, str | None]:
        """Return the estimator for `record`, and the reason why the policy does not apply, if any."""
        model, policy = str(body.get("model") or self._estimator.settings.model), self._estimator.policy
        if policy and body.get("model") and not policy.accepts_model(model):
            return self._get_estimator(model, False), "the policy is for another model"
        estimator = self._estimator if model == self._estimator.settings.model else self._get_estimator(model, True)
        try:
            estimator.validate_inputs([record])
        except ConsensusError as error:
            if not policy:
                raise
            return self._get_estimator(model, False), str(error)
        return estimator, None


def _build_verdict(record: Record, undecided_reason: str | None) -> Verdict:
    if record.error:
        return build_unscored_verdict(record.id, record.error)
    return {
        "id": record.id,
        "confidence": record.confidence,
        "decision": record.decision,
        "sentences": record.sentences,
        "checked_against": list_evidence_sources(record),
    } | ({"undecided": undecided_reason} if undecided_reason else {})
