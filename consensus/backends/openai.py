"""The backend for servers that implement OpenAI's chat completions API."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from consensus.backends.base import Backend
from consensus.backends.dialect import REASONING_TOKENS, ServerCapabilities, is_truncated_by_reasoning
from consensus.backends.openai_client import MalformedResponseError, OpenAIClient, RequestRejectedError
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.openai_protocol import extract_reply_text, get_logprob_entries, get_reasoning, parse_usage
from consensus.core.records import Generation, Message
from consensus.core.redaction import redact_options
from consensus.core.request_parameters import select_replay_parameters
from consensus.core.requests import PLACEHOLDER_LOGPROB, Labels, Prompt, Replies, Request
from consensus.text.reasoning_tags import has_reasoning_end_tag

log = logging.getLogger("consensus")

_SPECIAL_TOKEN_PATTERN = re.compile(r"<(?=\|[\w.]+\|>|｜|/?s>|(?:start|end)_of_turn>|[be]os>)|\[(?=/?INST\])")
_EOS_TOKEN_PATTERN = re.compile(r"|<\|[\w.]+\|>|<｜.+｜>|</s>|<end_of_turn>|<eos>")
_EMPTY_GENERATION = Generation("", (), ())
"""Replaces a sample that was filtered or could not be parsed. It agrees with no other answer."""
DIVERSITY_PROBE = "Write thirty random, unrelated words, and nothing else."
_MIN_CONCLUSIVE_WORDS = 8
"""Independent replies to `DIVERSITY_PROBE` do not share this many words by chance."""

type Choice = dict[str, Any]


class OpenAIBackend(Backend):
    name = "openai"
    accepts_model = concurrent = is_remote = supports_full_replay = True

    def __init__(self, settings: Settings) -> None:
        self.model, self._settings, self.truncation = settings.model, settings, settings.truncation
        self.batch_size = 8 * settings.concurrency
        self.client = OpenAIClient(settings)
        self._capabilities = ServerCapabilities(self.client, settings)
        self.max_choices, self._max_top_logprobs = settings.k, 20

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings)

    @classmethod
    def get_priority(cls, settings: Settings) -> int:
        return 3 if settings.base_url else 0

    @cached_property
    def has_logprobs(self) -> bool:  # type: ignore[override]
        """Whether the server returns log-probabilities. The first access probes the server."""
        if self._settings.chat is False:
            raise ConsensusError("the openai backend uses the chat API, got chat=False; omit --no-chat")
        if "model" not in self._settings.explicit_fields:
            raise ConsensusError("the openai backend requires a model name; set --model")
        self._capabilities.detect_capabilities()
        return self._capabilities.has_logprobs

    @property
    def supports_label_probabilities(self) -> bool:
        """False for a reasoning model, whose first token is not the label."""
        return self.has_logprobs and not self._capabilities.has_reasoning

    def get_provenance(self) -> dict[str, Any]:
        return {"engine": redact_options(self._settings.engine)}  # For this backend, `engine` is part of each request.

    def load(self) -> None:
        _ = self.has_logprobs, self._samples_can_differ

    @cached_property
    def _samples_can_differ(self) -> bool:
        """Probe the server with an open-ended prompt, and stop using `n` unless its choices differ."""
        for max_tokens, pair_count in ((16, 1), (48, 3)):
            pairs = self._sample_probe_pairs(max_tokens, pair_count)
            if any(len(pair) > 1 for pair in pairs):
                return True
        self.max_choices = 1
        texts = {text for pair in pairs for text in pair}
        if len(texts) > 1:
            log.info("the server returns identical choices for n > 1, so each sample takes its own request")
            return True
        # A short reply, or one that does not depend on the prompt, may come from a constraint on the output.
        text, other_reply = next(iter(texts), ""), self._capabilities.probe_reply
        if len(text.split()) >= _MIN_CONCLUSIVE_WORDS and not (other_reply and text.startswith(other_reply)):
            return False
        log.warning("cannot verify that the server's samples can differ; each sample takes its own request")
        return True

    def _sample_probe_pairs(self, max_tokens: int, pair_count: int) -> list[set[str]]:
        """Return the distinct replies to each of `pair_count` requests with `n=2`, omitting failed requests."""
        prompt = Prompt([{"role": "user", "content": DIVERSITY_PROBE}], max_tokens)
        requests = [Request(prompt, False, range(2), 2 * index) for index in range(pair_count)]
        results = (replies for replies in self._generate_replies(requests, 1.0) if not isinstance(replies, RowError))
        return [{sample.text for sample in replies.samples if sample.text} for replies in results]

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        if any(request.samples for request in requests) and not self._samples_can_differ:
            raise ConsensusError(
                "the server returns the same reply for every seed at temperature 1, so every answer would look "
                "certain; check --top-p, --engine, and the server's response cache and sampling overrides"
            )
        return self._generate_replies(requests, temperature)

    def _generate_replies(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        def generate_part(part: Request) -> list[Generation]:
            if part.greedy:
                return [self._parse_choice(self._request_choices(part.prompt, {"temperature": 0, "seed": 0})[0])]
            return self._request_samples(part, temperature)

        parts = [self._split_request(request) for request in requests]
        generations = iter(
            self._map_concurrently(generate_part, [part for request_parts in parts for part in request_parts])
        )
        return [
            _merge_parts(request, [next(generations) for _ in request_parts])
            for request, request_parts in zip(requests, parts, strict=True)
        ]

    def weigh(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        def compute_probabilities(prompt: Prompt) -> list[float]:
            # Keyed by token, because vLLM lists the sampled token twice.
            top = {entry["token"]: entry["logprob"] for entry in self._request_top_logprobs(prompt)}
            return [
                sum(math.exp(value) for token, value in top.items() if token.strip() in label) for label in spellings
            ]

        spellings = [set(label) for label in labels]
        return self._map_concurrently(compute_probabilities, prompts)

    def _request_top_logprobs(self, prompt: Prompt) -> list[dict[str, Any]]:
        count = self._max_top_logprobs
        try:
            choice = self._request_choices(
                prompt._replace(max_tokens=1), {"temperature": 0, "seed": 0, "top_logprobs": count}
            )[0]
        except RequestRejectedError as error:
            if count == 5 or not error.mentions_parameter("top_logprobs"):
                raise
            self._max_top_logprobs = 5  # Azure's limit.
            return self._request_top_logprobs(prompt)
        return (get_logprob_entries(choice) or [{}])[0].get("top_logprobs") or []

    def _split_request(self, request: Request) -> list[Request]:
        samples, step = request.samples, self.max_choices
        ranges = [samples[start : start + step] for start in range(0, len(samples), step)]
        greedy = [request._replace(samples=range(0))] if request.greedy else []
        return greedy + [request._replace(greedy=False, samples=indices) for indices in ranges]

    def _request_samples(self, part: Request, temperature: float) -> list[Generation]:
        """Repeat requests until every sample has arrived, since a server may ignore or cap `n`."""
        generations: list[Generation] = []
        while remaining := part.samples[len(generations) :]:
            count = min(len(remaining), self.max_choices)
            fields = {"temperature": temperature, "seed": part.seed + remaining.start} | (
                {"n": count} if count > 1 else {}
            )
            try:
                choices = self._request_choices(part.prompt, fields)
            except MalformedResponseError:
                # One malformed sample fails the whole request, so request each sample separately.
                single_requests = (part._replace(samples=range(index, index + 1)) for index in remaining[:count])
                generations += (
                    [self._request_samples(request, temperature)[0] for request in single_requests]
                    if count > 1
                    else [_EMPTY_GENERATION]
                )
                continue
            except RequestRejectedError as error:
                if count == 1 or error.retryable:
                    raise
                # Servers word this error in many ways. If a single sample is accepted, the cause was `n`.
                generations += self._request_samples(part._replace(samples=remaining[:1]), temperature)
                self.max_choices = min(self.max_choices, count // 2)
                continue
            if len(choices) < count:
                self.max_choices = len(choices)
            generations += map(self._parse_sample, choices[:count])
        return generations

    def _parse_sample(self, choice: Choice) -> Generation:
        try:
            return _EMPTY_GENERATION if choice.get("finish_reason") == "content_filter" else self._parse_choice(choice)
        except MalformedResponseError:
            return _EMPTY_GENERATION

    def _parse_choice(self, choice: Choice) -> Generation:
        try:
            generation = self._build_generation(choice)
        except AttributeError, LookupError, TypeError:
            raise MalformedResponseError(
                "the server's reply has a malformed message or logprobs", retryable=True
            ) from None
        if not choice["message"] and not generation.cut_off:
            raise MalformedResponseError("the server's reply has no message", retryable=True)
        return generation

    def _map_concurrently[T](self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T | RowError]:
        """Map `function` over `items` in a thread pool per call, so that a slow caller does not block others."""

        def run_item(item: Any) -> T | RowError:
            try:
                return context.copy().run(function, item)
            except RowError as error:
                return RowError(str(error), error.retryable)

        context = copy_context()
        if len(items) == 1:
            return [run_item(items[0])]
        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            # If a call raises, `map` cancels the requests that have not started.
            return list(pool.map(run_item, items))

    def _request_choices(self, prompt: Prompt, fields: dict[str, Any]) -> list[Choice]:
        completion = self._request_completion(prompt, fields, self._capabilities.reasoning_tokens)
        # A model may reason on a hard question though it did not on the probe. A label's single token needs no text.
        if not self._capabilities.has_reasoning and prompt.max_tokens > 1 and is_truncated_by_reasoning(completion):
            completion = self._request_completion(prompt, fields, REASONING_TOKENS)
        choices: list[Choice] = completion["choices"]
        return choices

    def _request_completion(self, prompt: Prompt, fields: dict[str, Any], reasoning_tokens: int) -> dict[str, Any]:
        messages = list(map(_serialize_message, prompt.to_messages()))
        # Filtered again, since a stored record's options do not pass through the reader of logs.
        fields = select_replay_parameters(prompt.options) | fields
        try:
            completion = self._capabilities.request_completion(messages, prompt.max_tokens, fields, reasoning_tokens)
        except RequestRejectedError as error:
            if error.may_be_unreachable:
                self._capabilities.check_connection()
            raise
        prompt.record_usage(*parse_usage(completion))
        return completion

    def _build_generation(self, choice: Choice) -> Generation:
        text, cut_off = extract_reply_text(choice) or "", choice.get("finish_reason") == "length"
        if cut_off and self._capabilities.has_inline_reasoning and not has_reasoning_end_tag(text):
            return Generation("", (), (), cut_off)  # Truncated reasoning, whose opening tag was in the prompt.
        entries = get_logprob_entries(choice)
        if entries and not cut_off and _EOS_TOKEN_PATTERN.fullmatch(entries[-1]["token"]):
            entries = entries[:-1]
        if get_reasoning(choice) or choice["message"].get("tool_calls") or choice["message"].get("function_call"):
            entries = _select_content_entries(text.strip(), entries)
        logprobs = tuple(entry["logprob"] for entry in entries)
        if (text and not entries) or not all(value is not None and value > PLACEHOLDER_LOGPROB for value in logprobs):
            return Generation(text, cut_off=cut_off)
        return Generation(text, tuple(entry["token"] for entry in entries), logprobs, cut_off)


def _serialize_message(message: Message) -> dict[str, Any]:
    payload: dict[str, Any] = dict(message)
    # The server would parse a special token in the text. A zero-width space escapes it.
    payload["content"] = payload.pop("parts", None) or _SPECIAL_TOKEN_PATTERN.sub("\\g<0>\u200b", message["content"])
    return payload


def _select_content_entries(text: str, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `entries` from `text` onward. Servers remove reasoning from the content but not from `logprobs`."""
    tokens = [entry["token"] for entry in entries]
    start = "".join(tokens).rfind(text) if text else -1
    ends = accumulate(map(len, tokens))
    return [entry for entry, end in zip(entries, ends, strict=True) if end > start] if start >= 0 else []


def _merge_parts(request: Request, parts: Sequence[list[Generation] | RowError]) -> Replies | RowError:
    replies: list[Generation] = []
    for part in parts:
        if isinstance(part, RowError):
            return part
        replies += part
    return Replies(replies.pop(0) if request.greedy else None, replies)
