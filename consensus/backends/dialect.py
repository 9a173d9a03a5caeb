"""Detects which parameters a server accepts, by short probe requests at startup.

A rejected parameter is omitted from later requests, unless that would change the requested sampling distribution.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from consensus.backends.base import is_reasoning_only
from consensus.backends.openai_client import OpenAIClient, RequestRejectedError
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.openai_protocol import get_logprob_entries, has_reasoning
from consensus.text.reasoning_tags import has_reasoning_end_tag

log = logging.getLogger("consensus")

REASONING_TOKENS = 4096
_PROBE_MESSAGES = [{"role": "user", "content": "Reply with just the word: yes"}]
_PROBE_FIELDS = {"temperature": 0, "seed": 0}
_PROBE_TOKENS = 4
_PROBE_REASONING_TOKENS = 512
"""A truncated reply to the probe may be reasoning, whose closing tag appears only in a longer reply."""


def is_truncated_by_reasoning(completion: Mapping[str, Any]) -> bool:
    """Return whether reasoning, hidden or not, exhausted `max_tokens` in any choice."""
    return any(
        has_reasoning(completion) or is_reasoning_only(str(choice["message"].get("content") or ""))
        for choice in completion["choices"]
        if choice.get("finish_reason") == "length"
    )


class ServerCapabilities:
    def __init__(self, client: OpenAIClient, settings: Settings) -> None:
        self._client, self._settings = client, settings
        # Servers take omitted parameters from the model's generation config, which often truncates the distribution.
        self._optional_parameters: dict[str, Any] = settings.truncation._asdict() | {
            "min_p": 0,
            "repetition_penalty": 1,
        }
        self._optional_parameters |= {
            "logprobs": True,
            "top_logprobs": 0,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        self._rejected_parameters: set[str] = set()
        self._max_tokens_name = "max_tokens"
        self._top_p_excludes_temperature = False
        self.has_reasoning = self.has_inline_reasoning = self.has_logprobs = False
        """Inline reasoning is reasoning that is part of the message content."""
        self.probe_reply = ""

    @property
    def reasoning_tokens(self) -> int:
        return REASONING_TOKENS if self.has_reasoning else 0

    def request_completion(
        self, messages: Any, max_tokens: int, fields: Mapping[str, Any], reasoning_tokens: int
    ) -> dict[str, Any]:
        """Send one request, with `reasoning_tokens` added to `max_tokens` as far as the context window allows."""
        try:
            return self._client.create_completion(self._build_body(messages, max_tokens + reasoning_tokens, fields))
        except RequestRejectedError as error:
            if error.retryable or not reasoning_tokens:
                raise
        # Without a limit a server generates up to its own, which is below the limit that it has just rejected.
        return self._client.create_completion(self._build_body(messages, None, fields))

    def detect_capabilities(self) -> None:
        for reasoning_tokens in (0, _PROBE_REASONING_TOKENS):
            completion = self._send_probe(reasoning_tokens)
            choice = completion["choices"][0]
            self.probe_reply = str(choice["message"].get("content") or "")
            self.has_inline_reasoning = has_reasoning_end_tag(self.probe_reply)
            self.has_reasoning |= (
                self.has_inline_reasoning or has_reasoning(completion) or is_truncated_by_reasoning(completion)
            )
            self.has_logprobs = bool(get_logprob_entries(choice))
            if self.has_inline_reasoning or has_reasoning(completion) or choice.get("finish_reason") != "length":
                break
        if self.has_reasoning:
            log.info(f"{self._settings.model} is a reasoning model; adding {REASONING_TOKENS} to max_tokens")

    def check_connection(self) -> None:
        """Raise `ConsensusError` if a probe fails too, which shows that a failure was not specific to one request."""
        self._send_probe(0)

    def _build_body(
        self, messages: Any, max_tokens: int | None, fields: Mapping[str, Any], omitted: Collection[str] = ()
    ) -> dict[str, Any]:
        omitted = {*self._rejected_parameters, *omitted}
        if self._top_p_excludes_temperature:  # Greedy decoding needs no top_p, and samples use the default of 1.
            omitted.add("top_p" if fields.get("temperature") == 0 else "temperature")
        limit = {} if max_tokens is None else {self._max_tokens_name: max_tokens}
        parameters = {
            name: value for name, value in {**self._optional_parameters, **fields}.items() if name not in omitted
        }
        overrides = self._settings.engine or {}
        return {"model": self._settings.model, "messages": messages, **limit, **parameters, **overrides}

    def _send_probe(self, reasoning_tokens: int) -> dict[str, Any]:
        while True:
            try:
                token_budget = self.reasoning_tokens or reasoning_tokens
                return self.request_completion(_PROBE_MESSAGES, _PROBE_TOKENS, _PROBE_FIELDS, token_budget)
            except RowError as error:
                if isinstance(error, RequestRejectedError) and error.may_be_unreachable:
                    raise ConsensusError("cannot reach the server; check --base-url and that it is running") from None
                if not (isinstance(error, RequestRejectedError) and self._adjust_parameters(error)):
                    raise ConsensusError(str(error)) from None

    def _adjust_parameters(self, error: RequestRejectedError) -> bool:
        """Adjust the request parameters after `error`, and return whether any changed."""
        mentioned = {
            name for name in (*self._optional_parameters, *_PROBE_FIELDS) if error.mentions_parameter(name)
        } - self._rejected_parameters
        is_top_p_conflict = mentioned >= {"temperature", "top_p"} and not self._top_p_excludes_temperature
        if "top_k" in mentioned and self._optional_parameters["top_k"] == 0 and "-1" in str(error):
            self._optional_parameters[
                "top_k"
            ] = -1  # SGLang disables top-k with -1. If omitted, the model's default applies.
        elif is_top_p_conflict and self._settings.top_p != 1:
            if self._settings.temperature != 1:
                raise ConsensusError(
                    "the server accepts only one of temperature and top_p, "
                    f"got temperature={self._settings.temperature} and top_p={self._settings.top_p}"
                )
            self._top_p_excludes_temperature = True
        elif mentioned:
            # The greedy answer needs temperature, so it is dropped only if it is rejected without the others too.
            self._drop_parameters(mentioned - {"temperature"} or mentioned)
        elif error.mentions_parameter("max_tokens") and self._max_tokens_name == "max_tokens":
            self._max_tokens_name = "max_completion_tokens"
        elif (
            error.mentions_parameter("max_tokens") and not self.has_reasoning
        ):  # OpenAI's error when reasoning exhausts the limit.
            self.has_reasoning = True
        elif not error.retryable and (rejected := self._find_rejected_parameters()):
            self._drop_parameters(rejected)
        else:
            return False
        return True

    def _drop_parameters(self, names: set[str]) -> None:
        explicit_names = {
            *self._settings.truncation.get_active_fields(),
            *["temperature"] * (self._settings.temperature != 1),
        }
        for name in names & explicit_names:
            raise ConsensusError(f"the server does not support {name}, got {getattr(self._settings, name)}; omit it")
        if "temperature" in names:
            log.warning("the server does not support temperature, so generated answers are sampled, not greedy")
        self._rejected_parameters |= names | ({"top_logprobs"} if "logprobs" in names else set())

    def _find_rejected_parameters(self) -> set[str]:
        """Test each optional parameter alone, after an error that names none of them.

        For Mistral's models, vLLM rejects `chat_template_kwargs` with "chat_template is not supported".
        """
        candidates = {*self._optional_parameters, "seed"} - self._rejected_parameters

        def is_rejected(included: set[str]) -> bool:
            try:
                self._client.create_completion(
                    self._build_body(_PROBE_MESSAGES, _PROBE_TOKENS, _PROBE_FIELDS, candidates - included)
                )
            except RowError as error:
                if error.retryable:
                    raise ConsensusError(str(error)) from None
                return True
            return False

        if is_rejected(set()):
            return set()
        return {name for name in candidates if is_rejected({name, "logprobs"} if name == "top_logprobs" else {name})}
