"""The FastAPI application: routes, error status codes and the listening socket."""

import asyncio
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException as StarletteHTTPException

from consensus.core.errors import ConsensusError, truncate_text
from consensus.core.records import Record, encode
from consensus.server.apis.base import VERDICT_FIELD, ModelApi, build_openai_error
from consensus.server.proxy import VERDICT_HEADERS, Proxy
from consensus.server.request_validation import (
    API_KEY_VARIABLE,
    authenticate_request,
    extract_trace_headers,
    is_loopback,
    read_json,
)
from consensus.server.scoring_service import BadRequestError, QueueFullError, ScoringService
from consensus.server.tracing import VerdictTracer

_STRING_ARRAY_SCHEMA = {"type": "array", "items": {"type": "string"}}
_ROW_SCHEMA = {
    "type": "object",
    "description": "Requires question or messages. Other keys pass through to the record.",
    "properties": {
        **{name: {"type": "string"} for name in ("id", "question", "context", "answer")},
        **dict.fromkeys(("choices", "answers", "samples"), _STRING_ARRAY_SCHEMA),
        "messages": {"type": "array", "items": {"type": "object", "required": ["role", "content"]}},
        "k": {"type": "integer", "minimum": 2},
    },
}
_REQUEST_BODY = {
    "schema": {"oneOf": [_ROW_SCHEMA, {"type": "array", "items": _ROW_SCHEMA}]},
    "example": {"question": "Who wrote Emma?"},
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "A record for a row, or a list of records for a list, where an invalid row has `error`."},
    401: {"description": "The API key is missing or wrong."},
    413: {"description": "The body is too large, or has more rows than the queue capacity."},
    422: {"description": "The request is invalid."},
    429: {"description": "The queue is full."},
    504: {"description": "Scoring timed out."},
    503: {"description": "The model backend failed."},
}
_VERDICT_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string"},
        "confidence": {"type": ["number", "null"]},
        "decision": {"enum": ["answer", "abstain", None]},
        "sentences": {"type": ["array", "null"], "items": {"type": "object"}},
        "checked_against": _STRING_ARRAY_SCHEMA,
        **{name: {"type": "string"} for name in ("unscored", "undecided")},
        "withheld": {"type": "boolean"},
    },
}
_SCREENED_RESPONSE = {
    "content": {"application/json": {"schema": {"type": "object", "properties": {VERDICT_FIELD: _VERDICT_SCHEMA}}}},
    "headers": {header: {"schema": {"type": "string"}} for header in VERDICT_HEADERS.values()},
}


def create_app(service: ScoringService, api_key: str | None = None, proxy: Proxy | None = None) -> FastAPI:
    tracer = proxy.tracer if proxy else VerdictTracer()

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with proxy.manage_lifespan() if proxy else nullcontext():
            yield
        await asyncio.to_thread(tracer.flush_and_close)  # After a signal, uvicorn exits without running `atexit`.

    summary = "Know when to trust a language model's answer."
    app = FastAPI(title="consensus", summary=summary, lifespan=manage_lifespan)
    openapi_extra: dict[str, Any] = {"requestBody": {"required": True, "content": {"application/json": _REQUEST_BODY}}}

    async def handle_request(
        request: Request, handler: Callable[[Any, Request], Awaitable[Response]], max_bytes: int
    ) -> Response:
        start_time, status = time.perf_counter(), 500
        try:
            authenticate_request(request, api_key)
            response = await handler(await read_json(request, max_bytes), request)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            service.metrics.count_request(status, time.perf_counter() - start_time)

    async def score_body(body: Any, request: Request) -> Response:
        start_time_ns, trace = time.time_ns(), extract_trace_headers(request)
        records = await _score_or_raise(service, body if isinstance(body, list) else [body], trace)
        for record in records:
            tracer.export_verdict(record, trace, start_time_ns, {"http.route": "/score"})
        if not isinstance(body, list) and records[0].error:
            raise HTTPException(503 if records[0].retry else 422, records[0].error)
        rows = [record.to_dict() for record in records]
        return Response(encode(rows if isinstance(body, list) else rows[0]), media_type="application/json")

    @app.post("/score", responses=_RESPONSES, openapi_extra=openapi_extra)
    async def score_rows(request: Request) -> Response:
        """Score one row or a list of rows."""
        return await handle_request(request, score_body, service.limits.max_body_bytes)

    def add_screened_route(proxy: Proxy, api: ModelApi) -> None:
        @app.post(f"/v1{api.path}", responses={200: _SCREENED_RESPONSE})
        async def screen_request(request: Request) -> Response:
            """Return the upstream server's reply with an added `consensus` field."""
            return await handle_request(request, partial(proxy.screen_request, api), service.limits.max_chat_bytes)

    if proxy:
        for api in proxy.apis:
            add_screened_route(proxy, api)
        app.add_exception_handler(StarletteHTTPException, partial(_build_error_response, proxy))

        @app.get("/v1/models")
        async def list_models(request: Request) -> Response:
            """Return the upstream server's response."""
            authenticate_request(request, api_key)
            return await proxy.list_models(request)

        @app.post("/v1/embeddings")
        async def create_embeddings(request: Request) -> Response:
            """Return the upstream server's response."""
            authenticate_request(request, api_key)
            return await proxy.forward_embeddings(await read_json(request, service.limits.max_chat_bytes), request)

    @app.get("/health", responses={503: {"description": "The engine has stopped, or every reply is withheld."}})
    async def get_health() -> Response:
        """Return 200 once the models are loaded. No API key is required."""
        try:
            service.check_health()
            failure = proxy and proxy.get_health_failure()
        except ConsensusError:  # Its message is not for a route without authentication.
            failure = "the inference engine has stopped; restart the service"
        if failure:
            return JSONResponse({"status": "unhealthy", "reason": failure}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def get_metrics(request: Request) -> Response:
        """Return coverage, confidence and latency metrics in the Prometheus text format."""
        authenticate_request(request, api_key)
        return Response(service.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    return app


def bind_socket(host: str, port: int) -> tuple[socket.socket, str | None]:
    """Return the bound socket and the API key. Call this before loading models, to fail fast."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    if not api_key and not is_loopback(host):
        raise ConsensusError(f"--host must be a loopback address unless {API_KEY_VARIABLE} is set, got {host!r}")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise ConsensusError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener, api_key


def run_server(app: FastAPI, listener: socket.socket, timeout_seconds: float) -> None:
    """Serve until a signal arrives, then let in-flight requests finish within the timeout."""
    shutdown_timeout = math.ceil(timeout_seconds)
    uvicorn.Server(
        uvicorn.Config(app, log_level="warning", server_header=False, timeout_graceful_shutdown=shutdown_timeout)
    ).run([listener])


async def _build_error_response(proxy: Proxy, request: Request, error: Any) -> Response:
    """Return an `HTTPException` in the format that the client of the request's route reads."""
    path, message = request.url.path, error.detail
    if not path.startswith("/v1/"):
        return await http_exception_handler(request, error)
    if error.status_code in (404, 405):
        screened_routes = ", ".join(f"POST /v1{api.path}" for api in proxy.apis)
        message = (
            f"the route must be {screened_routes}, POST /v1/embeddings or GET /v1/models, got "
            f"{request.method} {truncate_text(path)}"
        )
    build_error = next((api.build_error for api in proxy.apis if path.startswith(f"/v1{api.path}")), build_openai_error)
    return JSONResponse(build_error(error.status_code, message), error.status_code, error.headers)


async def _score_or_raise(service: ScoringService, rows: list[Any], trace: dict[str, str]) -> list[Record]:
    if len(rows) > service.limits.max_queue_rows:
        raise HTTPException(
            413, f"a request may have at most {service.limits.max_queue_rows:,} rows, got {len(rows):,}"
        )
    try:
        return await service.score_rows(rows, trace)
    except TimeoutError:
        raise HTTPException(504, f"scoring timed out after {service.limits.timeout_seconds:g} seconds") from None
    except QueueFullError as error:
        raise HTTPException(429, str(error), {"Retry-After": "1"}) from None
    except ConsensusError as error:
        raise HTTPException(422 if isinstance(error, BadRequestError) else 503, str(error)) from None
