"""The proxy: forwards requests upstream and adds a verdict to each reply."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx2
from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from consensus.backends.openai import OpenAIBackend
from consensus.core.errors import ABANDONED_STREAM, ConsensusError, RowError, truncate_text
from consensus.core.records import encode
from consensus.core.wire_json import decode_completion
from consensus.data.adapters.chat import JsonObject, Payload
from consensus.data.field_parsers import parse_context
from consensus.server.apis.base import VERDICT_FIELD, ModelApi, StreamAccumulator, Verdict
from consensus.server.apis.chat_completions import ChatCompletionsApi
from consensus.server.apis.messages import MessagesApi
from consensus.server.apis.responses import ResponsesApi
from consensus.server.health import WithholdingMonitor
from consensus.server.request_validation import extract_trace_headers
from consensus.server.scoring_service import EstimatorScoringService
from consensus.server.sse import Event, EventParser, append_field, encode_event
from consensus.server.tracing import VerdictTracer
from consensus.server.upstream import UpstreamClient, is_event_stream, select_response_headers
from consensus.server.verdicts import ProxiedRequest, ReplyScorer, build_unscored_verdict, generate_id

_ROUTING_FIELDS = ("api_base", "base_url", "api_key")
"""Body fields that are dropped, since a gateway such as LiteLLM uses them to override its host and API key."""
_PAGINATION_PARAMETERS = ("after_id", "before_id", "limit")
VERDICT_HEADERS = {name: f"x-consensus-{name}" for name in ("id", "confidence", "decision")}


@dataclass(frozen=True)
class ProxyConfig:
    """How the proxy treats responses. By default it only annotates them."""

    withhold: bool = False
    replacement: str | None = None
    shadow_fraction: float | None = None
    """The fraction of responses to score asynchronously, after they are sent."""

    @property
    def can_withhold(self) -> bool:
        return self.withhold or self.replacement is not None

    def validate_options(self, has_policy: bool) -> None:
        if self.can_withhold and (self.shadow_fraction is not None or not has_policy):
            raise ConsensusError("--withhold and --replace-with require --policy and cannot be combined with --shadow")


@dataclass
class _UpstreamStream:
    response: httpx2.Response
    request: ProxiedRequest
    accumulator: StreamAccumulator
    is_judged: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    """The client's response headers, which get the verdict once it is known."""


class _EventStreamResponse(StreamingResponse):
    """Calls `on_close` however the response ends. A generator's `finally` is skipped if it was never started."""

    def __init__(
        self,
        content: AsyncIterator[bytes],
        headers: Mapping[str, str],
        defers_headers: bool,
        on_close: Callable[[], Awaitable[None]],
    ) -> None:
        """If `defers_headers`, `headers` are read and sent only when `content` yields its first bytes."""
        super().__init__(content, headers=headers, media_type="text/event-stream")
        self._final_headers, self._defers_headers, self._on_close = headers, defers_headers, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_headers_with_body(message: Message) -> None:
            if message["type"] == "http.response.start":
                return
            if self._defers_headers:
                self._defers_headers = False
                self.headers.update(self._final_headers)
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send(message)

        try:
            await super().__call__(scope, receive, send_headers_with_body if self._defers_headers else send)
        finally:
            await self._on_close()


class Proxy:
    def __init__(self, service: EstimatorScoringService, backend: OpenAIBackend, config: ProxyConfig) -> None:
        estimator = service.estimator
        self.apis = (ChatCompletionsApi(estimator.settings.engine or {}), ResponsesApi(), MessagesApi())
        self.tracer = VerdictTracer()
        self._config, self._model = config, backend.model
        self._upstream = UpstreamClient(backend.client, service.limits.timeout_seconds)
        self._reply_scorer = ReplyScorer(service, self.tracer, config.can_withhold)
        policy = estimator.policy
        self._monitor = WithholdingMonitor(estimator, policy) if config.can_withhold and policy else None
        self._pending_tasks: set[asyncio.Task[Verdict]] = set()

    @asynccontextmanager
    async def manage_lifespan(self) -> AsyncIterator[None]:
        async with self._upstream.open_connection_pool():
            yield
            await asyncio.gather(*self._pending_tasks)

    def get_health_failure(self) -> str | None:
        """Return why every reply is being withheld, or None if that is not so."""
        return self._monitor.get_failure() if self._monitor else None

    async def list_models(self, request: Request) -> Response:
        headers = extract_trace_headers(request) | self._upstream.select_anthropic_headers(request.headers)
        query = {name: value for name, value in request.query_params.items() if name in _PAGINATION_PARAMETERS}
        return self._upstream.copy_response(await self._upstream.send_request("/models", None, headers, query))

    async def forward_embeddings(self, body: Any, request: Request) -> Response:
        body = _omit_fields(body, *_ROUTING_FIELDS, "stream")  # A streamed response would be left unread.
        response = await self._upstream.send_request("/embeddings", body, extract_trace_headers(request))
        return self._upstream.copy_response(response)

    async def screen_request(self, api: ModelApi, body: Any, client_request: Request) -> Response:
        forwarded_body = api.prepare_request(_omit_fields(body, *_ROUTING_FIELDS, "context"), self._config.can_withhold)
        trace = extract_trace_headers(client_request)
        request = ProxiedRequest(generate_id(), api, forwarded_body, _validate_context(body.get("context")), trace)
        response = await self._upstream.send_request(
            api.path,
            {"model": self._model, **api.default_parameters, **forwarded_body},
            trace | self._upstream.select_anthropic_headers(client_request.headers),
        )
        if not response.is_success:
            return self._upstream.copy_response(response)
        headers = select_response_headers(response)
        if is_event_stream(response):
            headers |= _build_verdict_headers({"id": request.id})
            stream = _UpstreamStream(response, request, api.accumulator_class(), headers=headers)
            return _EventStreamResponse(
                self._relay_stream(stream), headers, self._config.can_withhold, partial(self._close_stream, stream)
            )
        content, verdict = await self._annotate_reply(response.content, request)
        return Response(content, 200, headers | _build_verdict_headers(verdict), "application/json")

    async def _annotate_reply(self, content: bytes, request: ProxiedRequest) -> tuple[bytes, Verdict]:
        try:
            reply = decode_completion(content)
            if (redacted := self._upstream.redact_secrets(content, request.api.has_error(reply))) != content:
                content, reply = redacted, decode_completion(redacted)
        except ValueError:
            failure = "the model's server sent no JSON object"
            await self._get_verdict(request, self._upstream.redact_secrets(content).decode(errors="replace"), failure)
            raise HTTPException(502, failure) from None
        verdict, replacement = await self._screen_reply(request, reply)
        return append_field(encode(replacement) if replacement else content, VERDICT_FIELD, verdict), verdict

    async def _relay_stream(self, stream: _UpstreamStream) -> AsyncIterator[bytes]:
        """Forward the upstream's bytes, delaying those from the event that is to carry the verdict."""
        api, accumulator, buffered = stream.request.api, stream.accumulator, list[Event]()
        async for events in _read_events(stream.response):
            for event in events:
                buffered.append(self._redact_event(api, event))
                accumulator.add_event(buffered[-1])
            if not self._config.can_withhold:
                count = accumulator.find_verdict_event(buffered) if accumulator.is_complete else len(buffered)
                if count:
                    yield b"".join(event.raw for event in buffered[:count])
                    del buffered[:count]
        failure = None
        if not accumulator.is_complete:
            failure = "the model's server broke off"
            error = api.build_error_chunk(failure)
            buffered.append(Event(b"\n" + encode_event(error), error))  # The last event may lack its blank line.
        elif accumulator.has_malformed_event:
            failure = "the stream has a malformed event"
        stream.is_judged = True
        verdict, replacement = await self._screen_reply(stream.request, accumulator.build_reply(), failure)
        stream.headers |= _build_verdict_headers(verdict)
        if replacement:
            yield api.encode_replacement(replacement, verdict)
        else:
            yield accumulator.encode_final_events(buffered, verdict)

    async def _close_stream(self, stream: _UpstreamStream) -> None:
        if not stream.is_judged:
            failure = None if stream.accumulator.is_complete else ABANDONED_STREAM
            self._start_judging(stream.request, stream.accumulator.build_reply(), failure)
        await stream.response.aclose()

    def _redact_event(self, api: ModelApi, event: Event) -> Event:
        if not event.raw.strip():
            return event
        raw = self._upstream.redact_secrets(event.raw, event.chunk is None or api.has_error(event.chunk))
        return event if raw == event.raw else next(EventParser().feed_bytes(raw + b"\n\n"))._replace(raw=raw)

    async def _screen_reply(
        self, request: ProxiedRequest, reply: Payload, failure: str | None = None
    ) -> tuple[Verdict, JsonObject | None]:
        """Return the verdict, and the reply to send in place of `reply` if it is withheld."""
        verdict, replacement = await self._get_verdict(request, reply, failure), None
        if verdict.get("withheld"):
            replacement = request.api.build_replacement(reply, self._config.replacement)
        request.api.store_reply(request.body, reply, replacement)
        return verdict, replacement

    async def _get_verdict(self, request: ProxiedRequest, reply: Any, failure: str | None) -> Verdict:
        if (task := self._start_judging(request, reply, failure)) is None:
            return build_unscored_verdict(request.id, "it is not among those that are scored")
        if self._config.shadow_fraction is not None:
            return build_unscored_verdict(request.id, "it is scored later, for the log")
        verdict = await asyncio.shield(task)
        if self._monitor:
            self._monitor.add_verdict(verdict)
        return verdict

    def _start_judging(self, request: ProxiedRequest, reply: Any, failure: str | None) -> asyncio.Task[Verdict] | None:
        """Score in a separate task, so that the response is logged even if the client has disconnected."""
        if self._config.shadow_fraction is not None and random.random() >= self._config.shadow_fraction:
            return None
        task = asyncio.create_task(self._reply_scorer.judge_reply(request, reply, failure))
        self._pending_tasks.add(task)
        task.add_done_callback(self._pending_tasks.discard)
        return task


def _build_verdict_headers(verdict: Verdict) -> dict[str, str]:
    return {header: str(verdict[name]) for name, header in VERDICT_HEADERS.items() if verdict.get(name) is not None}


def _omit_fields(body: Any, *names: str) -> JsonObject:
    if not isinstance(body, dict):
        raise HTTPException(400, f"the request body must be a JSON object, got {type(body).__name__}")
    return {name: value for name, value in body.items() if name not in names}


def _validate_context(context: Any) -> str | list[Any] | None:
    if context is None:
        return None
    with suppress(RowError):
        if isinstance(context, str | list):
            parse_context(context)
            return context
    raise HTTPException(
        400, f"context must be a string or a list of passages, got {truncate_text(encode(context).decode())}"
    )


async def _read_events(response: httpx2.Response) -> AsyncIterator[Iterator[Event]]:
    """Yield the events of each read. A dropped connection or a timeout ends the stream."""
    parser = EventParser()
    with suppress(httpx2.HTTPError):
        async for content in response.aiter_bytes():
            yield parser.feed_bytes(content)
    yield parser.flush_buffer()
