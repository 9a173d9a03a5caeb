"""The engine's entry point: loads a transformers model and runs requests on it in batches."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from consensus.core.config import Settings
from consensus.core.errors import NAN_OUTPUT_MESSAGE, RowError
from consensus.core.records import ReplyInternals
from consensus.core.requests import ONE_ROUND, Labels, Prompt, Replies, Request, Rounds
from consensus.inference import loader
from consensus.inference.device import format_dtype
from consensus.inference.engine.batching import batch_by_length, scale_token_budget, split_by_token_budget
from consensus.inference.engine.cached_runner import get_rope_threshold
from consensus.inference.engine.config import EngineConfig, select_config
from consensus.inference.engine.hidden_states import CapturingDecodeLoop, capture_hidden_states
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.engine.runner_selection import select_fallback_runner, select_runner
from consensus.inference.engine.scheduler import DecodeLoop, EncodedRequest
from consensus.inference.layers.attention import Indices
from consensus.inference.layers.linear import optimize_linear_layers
from consensus.inference.layers.output_head import LabelHead
from consensus.inference.oom import retry_on_oom
from consensus.inference.tokenizer import TokenizerWrapper


class LLMEngine:
    def __init__(self, settings: Settings, config: EngineConfig | None = None) -> None:
        loaded = settings.loaded
        network, tokenizer = loader.copy_loaded_model(loaded) if loaded else loader.load_model(settings)
        self._label_head, self.precision = LabelHead(network), format_dtype(network.dtype)
        is_encoder_decoder = (
            network.config.is_encoder_decoder
        )  # These models access `layer.weight`, which packing removes.
        optimize_linear_layers(network, allow_packing=not loaded and not is_encoder_decoder)
        self.context_window = getattr(
            network.config.get_text_config(), "max_position_embeddings", tokenizer.model_max_length
        )
        self._tokenizer_wrapper = TokenizerWrapper(tokenizer, settings.chat, self.context_window)
        self._eos_ids = {tokenizer.eos_token_id, *np.atleast_1d(network.generation_config.eos_token_id).tolist()}
        self.chat, self._truncation = self._tokenizer_wrapper.chat, settings.truncation
        self._config = config or select_config(network, settings.model_count)
        self.batch_size = self._config.batch_size
        self._runner = select_runner(network, self._config)
        self.network, self.tokenizer = network, tokenizer
        self._rope_threshold = get_rope_threshold(network)

    @property
    def can_pause_sequences(self) -> bool:
        return self._runner.shares_prompt_cache and self._runner.max_sequence_length >= self.context_window

    @cached_property
    def _fallback_runner(self) -> ModelRunner:
        return select_fallback_runner(self.network)

    def generate(
        self, requests: Sequence[Request], temperature: float, rounds: Rounds = ONE_ROUND
    ) -> list[Replies | RowError]:
        return self._generate_replies(
            requests, temperature, rounds, {} if any(request.captures_hidden_states for request in requests) else None
        )

    def run_teacher_forcing(
        self, prompts: Sequence[Prompt], replies: Sequence[Sequence[str]], temperatures: Sequence[float] = ()
    ) -> list[list[ReplyInternals] | RowError]:
        """Return the hidden states and token statistics of each prompt's `replies`, under teacher forcing."""
        eos_id = self.tokenizer.eos_token_id or 0
        forced_ids = {
            index: [[*self._tokenizer_wrapper.encode_reply(text), eos_id] for text in prompt_replies]
            for index, prompt_replies in enumerate(replies)
        }
        requests = [
            Request(prompt._replace(max_tokens=max(map(len, prompt_replies))), False, range(len(prompt_replies)))
            for prompt, prompt_replies in zip(prompts, forced_ids.values(), strict=True)
        ]
        return [
            result if isinstance(result, RowError) else [reply.inner for reply in result.samples if reply.inner]
            for result in self._generate_replies(requests, 1.0, ONE_ROUND, forced_ids, temperatures)
        ]

    @torch.inference_mode()
    def compute_attention_weights(self, prompt: Prompt, reply: str) -> Any:
        """Return each reply token's attention to its predecessor, `[layer, head, token]`, using eager attention."""
        reply_ids, network = self._tokenizer_wrapper.encode_reply(reply), self.network
        if isinstance(
            ids := self._tokenizer_wrapper.encode_prompt(prompt._replace(max_tokens=len(reply_ids))), RowError
        ):
            return ids
        with loader.override_attention(network, "eager"):
            tokens = torch.tensor([ids + reply_ids], device=network.device)
            layers = getattr(network.get_decoder()(tokens, output_attentions=True, use_cache=False), "attentions", None)
        if network.config.is_encoder_decoder or not layers:
            return RowError("attention scores need a decoder-only model that returns attention weights")
        return torch.stack(
            [layer[0, :, len(ids) :, len(ids) :].diagonal(-1, 1, 2).float().cpu() for layer in layers]
        ).numpy()

    def _generate_replies(
        self,
        requests: Sequence[Request],
        temperature: float,
        rounds: Rounds,
        forced_ids: Mapping[int, Sequence[list[int]]] | None,
        temperatures: Sequence[float] = (),
    ) -> list[Replies | RowError]:
        """Generate replies, and capture hidden states unless `forced_ids` is None."""

        def decode_batch(runner: ModelRunner, items: Sequence[EncodedRequest]) -> list[Replies | RowError]:
            loop_class = DecodeLoop if forced_ids is None else CapturingDecodeLoop
            loop = loop_class(items, self._tokenizer_wrapper, self._eos_ids, temperature, self._truncation, rounds)
            if isinstance(loop, CapturingDecodeLoop):
                loop.configure_capture(
                    self.network.config.get_text_config().hidden_size, forced_ids or {}, temperatures
                )
            prefill_length = min(len(item.ids) for item in items) if runner.max_length_spread else None
            logits = self._run_prefill(runner, items, loop.prompt_indices, prefill_length)
            return loop.generate_replies(runner, logits, prefill_length, self._config.speculative_rows)

        with nullcontext() if forced_ids is None else capture_hidden_states(self.network):
            return self._run_batched(requests, decode_batch)

    def compute_label_probabilities(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        label_ids = self._tokenizer_wrapper.encode_labels(labels)

        def compute_batch_probabilities(
            runner: ModelRunner, items: Sequence[EncodedRequest]
        ) -> list[list[float] | RowError]:
            probabilities = self._run_prefill(runner, items, np.arange(0)).softmax(1, dtype=torch.float32)
            rows = torch.stack([probabilities[:, ids].sum(1) for ids in label_ids], dim=1).tolist()
            return [RowError(NAN_OUTPUT_MESSAGE) if math.isnan(sum(row)) else row for row in rows]

        with self._label_head.upcast_logits([token for ids in label_ids for token in ids]):
            return self._run_batched([Request(prompt, greedy=False) for prompt in prompts], compute_batch_probabilities)

    def _run_batched[T](
        self,
        requests: Sequence[Request],
        function: Callable[[ModelRunner, Sequence[EncodedRequest]], list[T | RowError]],
    ) -> list[T | RowError]:
        """Apply `function` to batches that are limited by token count and sorted to group common prefixes."""

        @torch.inference_mode()
        def run_batch(runner: ModelRunner, items: Sequence[EncodedRequest]) -> list[T | RowError]:
            with runner.open_batch():
                return function(runner, items)

        def run_all_batches(encoded: dict[int, list[int]]) -> dict[int, T | RowError]:
            by_runner: dict[ModelRunner, list[EncodedRequest]] = {}
            for item in sorted(
                EncodedRequest(ids, request_index, requests[request_index]) for request_index, ids in encoded.items()
            ):
                runner = self._runner if item.max_length <= self._runner.max_sequence_length else self._fallback_runner
                by_runner.setdefault(runner, []).append(item)
            return {
                item.request_index: result
                for runner, items in by_runner.items()
                for batch in self._build_batches(runner, items)
                for item, result in zip(batch, retry_on_oom(partial(run_batch, runner), batch), strict=True)
            }

        return self._tokenizer_wrapper.map_encoded_prompts([request.prompt for request in requests], run_all_batches)

    def _build_batches(self, runner: ModelRunner, items: Sequence[EncodedRequest]) -> Iterable[list[EncodedRequest]]:
        if runner.shares_prompt_cache:
            cache_budget = scale_token_budget(items, self._config.cache_bytes // runner.cache_bytes_per_token)
            return split_by_token_budget(items, lambda *_: max(self._config.max_batch_tokens, cache_budget))
        # The rest of a longer prompt is fed during decode steps, so prefill-only requests need equal lengths.
        has_replies = all(item.streams for item in items)
        max_spread = sys.maxsize if runner.max_length_spread is None else runner.max_length_spread * has_replies
        return batch_by_length(items, 4 * self._config.max_batch_tokens, self._rope_threshold, max_spread)

    def _run_prefill(
        self,
        runner: ModelRunner,
        items: Sequence[EncodedRequest],
        prompt_indices: Indices,
        prefill_length: int | None = None,
    ) -> torch.Tensor:
        # Each sequence group holds its own copy of a shared prefix, so a longer prefix gets a larger budget.
        groups = split_by_token_budget(items, lambda common, extra: self._config.group_tokens + common + 2 * extra)
        return runner.run_prefill([[item.ids[:prefill_length] for item in group] for group in groups], prompt_indices)
