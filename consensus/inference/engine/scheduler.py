"""The decode loop. Sequences with identical tokens so far share one row of logits.

A sequence that is not yet requested advances at no cost while it matches a requested one, and pauses where it diverges.
Sampling in several rounds therefore shares as much computation as sampling in one.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from consensus.core.errors import NAN_OUTPUT_MESSAGE, RowError
from consensus.core.records import Generation
from consensus.core.requests import Replies, Request, Rounds, Truncation
from consensus.inference.engine.model_runner import ModelRunner
from consensus.inference.layers.attention import Indices
from consensus.inference.layers.sampler import GREEDY, sample_tokens
from consensus.inference.tokenizer import TokenizerWrapper


class EncodedRequest(NamedTuple):
    """A request with its prompt token ids, which are the sort key, and its index in the caller's list."""

    ids: list[int]
    request_index: int
    request: Request

    @property
    def expected_length(self) -> int:
        """The expected token count with replies, most of which end early or share a prefix."""
        return len(self.ids) + len(self.streams) * self.request.prompt.max_tokens // 6

    @property
    def max_total_length(self) -> int:
        """The token count with replies, if none ends early or shares a prefix."""
        return len(self.ids) + len(self.streams) * self.request.prompt.max_tokens

    @property
    def max_length(self) -> int:
        return len(self.ids) + self.request.prompt.max_tokens

    @property
    def streams(self) -> list[int]:
        request = self.request
        return [GREEDY] * request.greedy + [request.seed + index for index in request.samples]


@dataclass
class _Sequence:
    max_tokens: int
    stop: str | None
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    cut_off: bool = False
    reply: Generation | None = None


class DecodeLoop:
    def __init__(
        self,
        items: Sequence[EncodedRequest],
        tokenizer: TokenizerWrapper,
        eos_ids: Collection[int],
        temperature: float,
        truncation: Truncation,
        rounds: Rounds,
    ) -> None:
        self._items, self._tokenizer, self._eos_ids = items, tokenizer, eos_ids
        self._sampling_params, self._rounds = (temperature, truncation), rounds
        counts = [len(item.streams) for item in items]
        self._sequence_offsets = np.cumsum([0, *counts])
        self._requested_counts = np.zeros(len(items), np.intp)
        self._undecided_mask = np.ones(len(items), bool)
        # The remaining attributes have one entry per sequence.
        self.prompt_indices = np.repeat(np.arange(len(items)), counts)
        prompts = [item.request.prompt for item in items for _ in item.streams]
        self._sequences = [_Sequence(prompt.max_tokens, tokenizer.get_stop_string(prompt)) for prompt in prompts]
        self._streams = np.array([stream for item in items for stream in item.streams])
        self._requested_mask, self._unfinished_mask = np.zeros(len(prompts), bool), np.ones(len(prompts), bool)
        self._steps, self._branch_ids = np.zeros((2, len(prompts)), np.intp)
        """A branch id encodes a sequence's last token and its source row of logits. Equal ids mean equal sequences."""
        self._row_offset = 0

    def generate_replies(
        self, runner: ModelRunner, logits: Tensor, prefill_length: int | None, speculative_rows: int
    ) -> list[Replies | RowError]:
        """Decode until every requested sequence ends, starting from the prefill `logits`.

        If `prefill_length` is set, the rest of each prompt is fed one token per step before sampling starts.
        Speculative sequences fill each step up to `speculative_rows` rows.
        """
        self._pending_prompt_tokens = np.array(
            [len(item.ids) - (prefill_length or len(item.ids)) for item in self._items]
        )[self.prompt_indices]
        for index, item in enumerate(self._items):
            self._request_samples(index, self._rounds.get_first_count(item.request))
        self._process_logits(logits, np.arange(len(self.prompt_indices)), self.prompt_indices)
        while len(active := self._schedule_active()):
            capacity = speculative_rows - len(np.unique(self._branch_ids[active]))
            sequences, branches, branch_ids = self._group_branches(
                np.concatenate([active, self._schedule_speculative(capacity)])
            )
            self._process_logits(
                runner.run_decode(sequences, branches, branch_ids % logits.shape[1]), sequences, branches
            )
        return [self._collect_replies(index) for index in range(len(self._items))]

    def _group_branches(self, active: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the sequences that share a branch with an `active` one, their branch indices, and the branch ids.

        Branches are ordered by prompt.
        """
        branch_ids, first_indices = np.unique(self._branch_ids[active], return_index=True)
        sequences = np.flatnonzero(self._unfinished_mask & np.isin(self._branch_ids, branch_ids))
        by_prompt = np.argsort(self.prompt_indices[active[first_indices]], kind="stable")
        branch_ranks = np.argsort(by_prompt)
        return sequences, branch_ranks[np.searchsorted(branch_ids, self._branch_ids[sequences])], branch_ids[by_prompt]

    def _process_logits(self, logits: Tensor, sequences: Indices, rows: Indices) -> None:
        tokens, is_prefilling = np.empty_like(sequences), self._pending_prompt_tokens[sequences] > 0
        prefilling, decoding = sequences[is_prefilling], sequences[~is_prefilling]
        tokens[is_prefilling] = [
            self._items[self.prompt_indices[sequence_index]].ids[-self._pending_prompt_tokens[sequence_index]]
            for sequence_index in prefilling
        ]
        self._pending_prompt_tokens[prefilling] -= 1
        if len(decoding):
            sampled_tokens, logprobs = self._sample_tokens(logits, decoding, rows[~is_prefilling])
            tokens[~is_prefilling] = sampled_tokens
            self._unfinished_mask[decoding] = list(
                map(self._append_token, decoding.tolist(), sampled_tokens.tolist(), logprobs.tolist(), strict=True)
            )
            self._steps[decoding] += 1
        self._branch_ids[sequences] = (self._row_offset + rows) * logits.shape[1] + tokens
        self._row_offset += len(logits)

    def _sample_tokens(self, logits: Tensor, sequences: Indices, rows: Indices) -> tuple[Indices, Any]:
        return sample_tokens(logits, rows, self._streams[sequences], self._steps[sequences], *self._sampling_params)

    def _append_token(self, index: int, token: int, logprob: float) -> bool:
        """Append `token` to sequence `index`, and return whether the sequence continues."""
        sequence = self._sequences[index]
        sequence.ids.append(token)
        sequence.logprobs.append(logprob)
        return not math.isnan(logprob) and self._should_continue(index)

    def _should_continue(self, index: int) -> bool:
        sequence = self._sequences[index]
        if (token := sequence.ids[-1]) in self._eos_ids:
            return False
        if sequence.stop:
            sequence.text += self._tokenizer.decode_token(token)
            if sequence.stop in sequence.text:
                return False
        sequence.cut_off = len(sequence.ids) == sequence.max_tokens
        return not sequence.cut_off

    def _schedule_active(self) -> Indices:
        """Return the sequences for the next step. A request starts its next round without waiting for the others."""
        while True:
            active = np.flatnonzero(self._requested_mask & self._unfinished_mask)
            is_active = np.bincount(self.prompt_indices[active], minlength=len(self._items)) > 0
            paused = np.flatnonzero(self._undecided_mask & ~is_active).tolist()
            # The stopping rule runs the judge model, so paused requests are accumulated into a batch.
            if not paused or len(paused) < is_active.sum():
                return active
            self._undecided_mask[paused] = False
            partial_replies = {self._items[index].request_index: self._collect_replies(index) for index in paused}
            valid_replies = {
                request_index: replies
                for request_index, replies in partial_replies.items()
                if isinstance(replies, Replies)
            }
            continuing = self._rounds.select_unfinished_records(valid_replies) if valid_replies else ()
            for index in paused:
                if self._items[index].request_index in continuing:
                    self._request_samples(
                        index,
                        self._rounds.get_next_count(int(self._requested_counts[index]), self._items[index].request),
                    )

    def _schedule_speculative(self, capacity: int) -> Indices:
        """Return up to `capacity` sequences that would be requested next, to save decode steps in later rounds."""
        waiting = np.flatnonzero(
            self._unfinished_mask & ~self._requested_mask & self._undecided_mask[self.prompt_indices]
        )
        prompt_indices = self.prompt_indices[waiting]
        distances = waiting - self._sequence_offsets[prompt_indices] - self._requested_counts[prompt_indices]
        by_priority: Indices = waiting[np.argsort(distances, kind="stable")]
        return by_priority[: max(capacity, 0)]

    def _request_samples(self, index: int, count: int) -> None:
        self._requested_counts[index] = count
        self._undecided_mask[index] = count < len(self._items[index].request.samples)
        self._requested_mask[self._get_sequence_slice(index)] = True

    def _get_sequence_slice(self, index: int) -> slice:
        first = self._sequence_offsets[index]
        return slice(first, first + self._items[index].request.greedy + self._requested_counts[index])

    def _collect_replies(self, index: int) -> Replies | RowError:
        replies = []
        for sequence_index, sequence in enumerate(
            self._sequences[span := self._get_sequence_slice(index)], int(span.start)
        ):
            if math.isnan(sequence.logprobs[-1]):
                return RowError(NAN_OUTPUT_MESSAGE)
            sequence.reply = sequence.reply or self._build_generation(sequence_index)
            replies.append(sequence.reply)
        return Replies(replies.pop(0) if self._items[index].request.greedy else None, replies)

    def _build_generation(self, index: int) -> Generation:
        sequence = self._sequences[index]
        return self._tokenizer.build_generation(sequence.ids, sequence.logprobs, sequence.stop, sequence.cut_off)
