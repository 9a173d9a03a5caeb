"""A vLLM engine that any number of threads and backends feed continuously."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from consensus.backends.vllm_options import revise_engine_options
from consensus.core.child_processes import bind_children_to_parent
from consensus.core.errors import BackendDeadError, RowError, summarize_error
from consensus.core.request_context import raise_if_cancelled

log = logging.getLogger("consensus")

_POLL_SECONDS = 0.2
_SHUTDOWN_TIMEOUT_SECONDS = 10

_engines: WeakValueDictionary[Hashable, SharedEngine] = WeakValueDictionary()
_engines_lock = threading.Lock()


class EngineRequest(NamedTuple):
    token_ids: list[int]
    params: Any
    """A `vllm.SamplingParams`."""
    priority: int = 0
    """Lower values are scheduled first."""


class _Call:
    """One caller's requests. `outputs` and `unfinished_ids` are modified only by the engine's thread."""

    def __init__(self, requests: Sequence[EngineRequest]) -> None:
        self.requests, self.outputs = requests, list[Any]([None] * len(requests))
        self.unfinished_ids: set[str] = set()
        self.finished = threading.Event()


class SharedEngine:
    """Wraps a `vllm.LLM`. Its client is not thread-safe, so one thread adds all requests and collects all outputs.

    That thread exits when the engine is idle, so that an unreferenced engine is garbage-collected.
    """

    def __init__(self, llm: Any) -> None:
        self.llm = llm
        self.users: WeakSet[object] = WeakSet()
        self._lock = threading.Lock()
        self._commands: deque[Callable[[], None]] = deque()
        self._thread: threading.Thread | None = None
        self._request_ids = map(str, count())
        self._calls: dict[str, tuple[_Call, int]] = {}
        """The call and the index within it, by the id of each unfinished request."""
        self._failure: str | None = None

    def run_requests(self, requests: Sequence[EngineRequest]) -> list[Any]:
        """Return each request's `vllm.RequestOutput`, or a `RowError` if the engine rejects it."""
        self.check_health()
        call = _Call(requests)
        try:
            self._send_command(partial(self._add_call, call))
            # Polled, because `step` blocks forever if the engine's process is killed.
            while not call.finished.wait(_POLL_SECONDS):
                self.check_health()
                raise_if_cancelled()
        except BaseException:
            self._send_command(partial(self._abort_call, call))
            raise
        return call.outputs

    def check_health(self) -> None:
        """Raise `BackendDeadError` if the engine has failed or has been shut down."""
        if self._failure is None:
            client = self.llm.llm_engine.engine_core
            if hasattr(client, "resources") and client.resources.engine_dead:  # An in-process engine has none.
                self._failure = "its process exited"
        if self._failure is not None:
            raise BackendDeadError(f"the vLLM engine has stopped: {self._failure}")

    def remove_user(self, user: object) -> None:
        """Shut the engine down if `user` is its last."""
        with _engines_lock:
            self.users.discard(user)
            if self.users:
                return
            is_alive = self._is_alive()
            self._failure = self._failure or "it was closed"
            if is_alive and (thread := self._thread):
                thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
            self.llm.llm_engine.engine_core.shutdown()
            self.llm.renderer.shutdown()

    def _is_alive(self) -> bool:
        with suppress(BackendDeadError):
            self.check_health()
        return self._failure is None

    def _send_command(self, command: Callable[[], None]) -> None:
        with self._lock:
            self._commands.append(command)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_loop, name="vllm-engine", daemon=True)
                self._thread.start()

    def _run_loop(self) -> None:
        try:
            while self._failure is None and self._has_work():
                for _ in range(len(self._commands)):
                    self._commands.popleft()()
                for output in self.llm.llm_engine.step() if self._calls else ():
                    self._finish_request(output.request_id, output)
        except Exception as error:  # vLLM's errors share no base class. After any of them, its state is undefined.
            self._failure = self._failure or summarize_error(error)

    def _has_work(self) -> bool:
        with self._lock:
            if not self._commands and not self._calls:
                self._thread = None
            return self._thread is not None

    def _add_call(self, call: _Call) -> None:
        from vllm.exceptions import VLLMValidationError
        from vllm.inputs import tokens_input

        for index, (token_ids, params, priority) in enumerate(call.requests):
            request_id = next(self._request_ids)
            try:
                self.llm.llm_engine.add_request(request_id, tokens_input(token_ids), params, priority=priority)
            except VLLMValidationError as error:
                call.outputs[index] = RowError(f"vLLM rejected the request: {summarize_error(error)}")
            else:
                self._calls[request_id] = call, index
                call.unfinished_ids.add(request_id)
        if not call.unfinished_ids:
            call.finished.set()

    def _finish_request(self, request_id: str, output: Any) -> None:
        call, index = self._calls.pop(request_id)
        call.outputs[index] = output
        call.unfinished_ids.remove(request_id)
        if not call.unfinished_ids:
            call.finished.set()

    def _abort_call(self, call: _Call) -> None:
        self.llm.llm_engine.abort_request(list(call.unfinished_ids))
        for request_id in call.unfinished_ids:
            del self._calls[request_id]


def acquire_engine(
    user: object, model: str, revision: str, options: Mapping[str, Any], user_options: Mapping[str, Any]
) -> SharedEngine:
    """Return this process's running engine for these weights and options, or start one. See `remove_user`."""
    key = model, revision, repr(sorted(options.items()))
    with _engines_lock:
        if (engine := _engines.get(key)) is None or not engine._is_alive():
            engine = _engines[key] = SharedEngine(_start_engine(model, options, user_options))
        engine.users.add(user)
        return engine


def _start_engine(model: str, options: Mapping[str, Any], user_options: Mapping[str, Any]) -> Any:
    import vllm
    from pydantic import ValidationError

    try:
        with bind_children_to_parent():
            return vllm.LLM(model, **options)
    except ValidationError as error:  # Its first line only counts the errors.
        first_error = error.errors()[0]
        raise ValueError(" ".join([*map(str, first_error["loc"]), first_error["msg"]])) from error
    except Exception as error:
        if (revised_options := revise_engine_options(options, user_options, summary := summarize_error(error))) is None:
            raise
    log.info(f"restarting vLLM with revised defaults, after: {summary}")
    return _start_engine(model, revised_options, user_options)
