"""The GPU backend: converts requests for a vLLM engine, which concurrent calls share."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

from consensus.backends.base import LocalBackend
from consensus.backends.vllm_engine import EngineRequest, acquire_engine
from consensus.backends.vllm_options import build_engine_options, count_engine_gpus, get_user_options
from consensus.core.config import Settings
from consensus.core.errors import (
    NAN_OUTPUT_MESSAGE,
    ConsensusError,
    RowError,
    build_missing_extra_error,
    summarize_error,
)
from consensus.core.records import Generation, Message
from consensus.core.requests import ONE_ROUND, Labels, Prompt, Replies, Request, Rounds, run_rounds
from consensus.inference.tokenizer import CHAT_TEMPLATE_KWARGS, ChatRenderer, TokenizerWrapper

log = logging.getLogger("consensus")

_MAX_TEMPERATURE = 2
_NEUTRAL_SAMPLING_PARAMS = {"min_p": 0.0, "repetition_penalty": 1.0}
_ENVIRONMENT = {"VLLM_LOGGING_STREAM": "ext://sys.stderr", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1"}
"""By default vLLM logs to stdout, which carries the results, and reports usage statistics."""


@contextmanager
def _set_default_environment() -> Iterator[None]:
    """Set the unset variables of `_ENVIRONMENT` until the block exits. vLLM reads them at import and engine startup."""
    with ExitStack() as restore:
        for name in _ENVIRONMENT.keys() - os.environ.keys():
            os.environ[name] = _ENVIRONMENT[name]
            restore.callback(os.environ.pop, name, None)
        yield


class VLLMBackend(LocalBackend):
    name = "vllm"
    batch_size = 512
    concurrent = batches_continuously = True

    def __init__(self, settings: Settings) -> None:
        if settings.temperature > _MAX_TEMPERATURE:
            raise ConsensusError(
                f"temperature must be at most {_MAX_TEMPERATURE} for vLLM, got {settings.temperature}; "
                "use --backend transformers"
            )
        super().__init__(dataclasses.replace(settings, engine=get_user_options(settings)))

    @classmethod
    def get_priority(cls, settings: Settings) -> int:
        if settings.base_url or not (settings.device or "cuda").startswith("cuda") or not find_spec("vllm"):
            return 0
        from consensus.inference.device import count_gpus

        return 2 if count_gpus() and not _read_config(settings).get("is_encoder_decoder") else 0

    @property
    def gpu_count(self) -> int:  # type: ignore[override]
        return count_engine_gpus(self.settings)

    @_set_default_environment()
    def load(self) -> None:
        try:
            import vllm
            from vllm.platforms import current_platform
        except ImportError as error:
            raise build_missing_extra_error("vLLM", "vllm", error) from error
        from consensus.inference.device import format_dtype, wrap_model_loading
        from consensus.inference.loader import load_tokenizer

        settings = self.settings
        with wrap_model_loading(self.model):
            options = build_engine_options(settings, current_platform.is_cpu(), _read_config(settings))
            self._engine = acquire_engine(self, self.model, self.revision, options, settings.engine or {})
            llm = self._engine.llm
            tokenizer = llm.get_tokenizer()
            if not hasattr(tokenizer, "added_tokens_decoder"):  # The mistral-common tokenizer has no chat template.
                tokenizer = load_tokenizer(settings)
        self.precision = format_dtype(llm.model_config.dtype)
        # Each request gets new parameters, so vLLM need not deep-copy them.
        self._create_params = partial(
            vllm.SamplingParams, output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY, skip_clone=True
        )
        needs_renderer = settings.chat is not False and not getattr(tokenizer, "chat_template", None)
        renderer = create_chat_renderer(llm, tokenizer) if needs_renderer else None
        self._tokenizer = TokenizerWrapper(tokenizer, settings.chat, llm.model_config.max_model_len, renderer)
        self.chat = self._tokenizer.chat

    def close(self) -> None:
        self._engine.remove_user(self)
        del self._engine, self._tokenizer

    def check_health(self) -> None:
        self._engine.check_health()

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        return self.generate_in_rounds(requests, temperature, ONE_ROUND)

    def generate_in_rounds(
        self, requests: Sequence[Request], temperature: float, rounds: Rounds
    ) -> list[Replies | RowError]:
        def generate_batch(encoded: dict[int, list[int]]) -> dict[int, Replies | RowError]:
            results = run_rounds(partial(self._generate_round, encoded, temperature), requests, rounds)
            return {index: results[index] for index in encoded}

        return self._tokenizer.map_encoded_prompts([request.prompt for request in requests], generate_batch)

    def _generate_round(
        self, encoded: Mapping[int, list[int]], temperature: float, parts: Mapping[int, Request]
    ) -> list[Replies | RowError]:
        engine_requests = {
            index: self._build_engine_requests(encoded[index], part, temperature)
            for index, part in parts.items()
            if index in encoded
        }
        outputs = iter(self._engine.run_requests(list(chain.from_iterable(engine_requests.values()))))
        return [
            to_replies(self._tokenizer, part, [next(outputs) for _ in engine_requests[index]])
            if index in encoded
            else RowError("the prompt was not encoded")
            for index, part in parts.items()
        ]

    def weigh(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        label_ids = self._tokenizer.encode_labels(labels)
        token_ids = [token for ids in label_ids for token in ids]
        options = {"max_tokens": 1, "temperature": 0, "logprob_token_ids": token_ids, "detokenize": False}

        def compute_probabilities(encoded: dict[int, list[int]]) -> dict[int, list[float] | RowError]:
            requests = [EngineRequest(ids, self._create_params(**options)) for ids in encoded.values()]
            outputs = self._engine.run_requests(requests)
            return {index: _sum_labels(output, label_ids) for index, output in zip(encoded, outputs, strict=True)}

        return self._tokenizer.map_encoded_prompts(prompts, compute_probabilities)

    def _build_engine_requests(self, token_ids: list[int], request: Request, temperature: float) -> list[EngineRequest]:
        """Return separate requests for the greedy reply and the samples: a vLLM request has one temperature."""
        common = {"max_tokens": request.prompt.max_tokens, "logprobs": 0, **self.truncation._asdict()}
        common |= _NEUTRAL_SAMPLING_PARAMS
        stop = self._tokenizer.get_stop_string(request.prompt)
        # The engine checks stop tokens at each step. It learns of a stop string steps later, from the detokenizer.
        if stop and not (stop_ids := self._tokenizer.find_stop_tokens(stop)):
            common["stop"] = stop
        else:
            common |= {"detokenize": False, "stop_token_ids": list(stop_ids) if stop else None}
        variants: list[dict[str, Any]] = [{"temperature": 0}] if request.greedy else []
        if request.samples:
            # vLLM gives sample i the seed `seed + i`, as `Request` specifies.
            seed = request.seed + request.samples.start
            variants.append({"temperature": temperature, "n": len(request.samples), "seed": seed})
        # Later rounds and scoring requests overtake new rows, so that rows finish in order.
        priority = int(0 in request.samples)
        return [EngineRequest(token_ids, self._create_params(**common, **variant), priority) for variant in variants]


def create_chat_renderer(engine: Any, tokenizer: Any) -> ChatRenderer | None:
    """Wrap vLLM's renderer, for a model without a Jinja template. Return None if it has no chat format either."""

    def render_chat(messages: Sequence[Message]) -> list[int]:
        try:
            from vllm.renderers import ChatParams

            params = ChatParams(chat_template_kwargs=CHAT_TEMPLATE_KWARGS | {"tokenize": True})
            _, rendered = engine.renderer.render_messages(list(messages), params)
        except Exception as error:  # Each model's encoder raises its own types, including AssertionError.
            raise RowError(summarize_error(error)) from error
        return list(rendered.get("prompt_token_ids") or tokenizer.encode(rendered["prompt"], add_special_tokens=False))

    try:
        render_chat([{"role": "user", "content": "a"}])
    except RowError as error:
        log.info(f"vLLM renders no chat format for this model: {error}")
        return None
    return render_chat


def _read_config(settings: Settings) -> dict[str, Any]:
    from consensus.inference.device import read_model_config

    return read_model_config(settings.model, settings.engine)


def _find_output_error(output: Any) -> RowError | None:
    if isinstance(output, RowError):
        return output
    for completion in output.outputs:
        if completion.finish_reason not in ("stop", "length"):
            return RowError(f"vLLM returned finish_reason={completion.finish_reason!r}", retryable=True)
        if math.isnan(completion.cumulative_logprob):
            return RowError(NAN_OUTPUT_MESSAGE)
    return None


def _sum_labels(output: Any, label_ids: Sequence[Sequence[int]]) -> list[float] | RowError:
    return _find_output_error(output) or [
        sum(math.exp(output.outputs[0].logprobs[0][token].logprob) for token in ids) for ids in label_ids
    ]


def to_replies(tokenizer: TokenizerWrapper, request: Request, outputs: Sequence[Any]) -> Replies | RowError:
    """Convert one request's `RequestOutput`s, with the greedy one first, to `Replies`."""
    for error in filter(None, map(_find_output_error, outputs)):
        return error
    stop = tokenizer.get_stop_string(request.prompt)
    generations: dict[tuple[int, ...], Generation] = {}  # Equal samples are decoded, and later parsed, only once.
    replies: list[Generation] = []
    for completion in chain.from_iterable(output.outputs for output in outputs):
        if (ids := tuple(completion.token_ids)) not in generations:
            logprobs = [table[token].logprob for token, table in zip(ids, completion.logprobs, strict=True)]
            generations[ids] = tokenizer.build_generation(ids, logprobs, stop, completion.finish_reason == "length")
        replies.append(generations[ids])
    return Replies(replies.pop(0) if request.greedy else None, replies)
