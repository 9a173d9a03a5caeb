"""Captures hidden states and token entropies during decoding or teacher forcing, with no extra forward pass."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from consensus.core.records import Generation, ReplyInternals
from consensus.inference.engine.scheduler import DecodeLoop
from consensus.inference.layers.attention import Indices
from consensus.inference.layers.sampler import GREEDY

_LAYER_DEPTHS = (1 / 2, 2 / 3, 4 / 5)
"""The relative depths of the captured layers. Deeper ones encode the next token, and earlier ones surface form."""


@contextmanager
def capture_hidden_states(network: Any) -> Iterator[None]:
    """Concatenate each position's hidden states to its logits, so that every model runner returns them unchanged."""
    layers = max((module for module in network.get_decoder().modules() if isinstance(module, nn.ModuleList)), key=len)
    outputs: dict[int, Tensor] = {}

    def append_hidden_states(_: nn.Module, __: Any, options: Mapping[str, Any], output: Any) -> Any:
        logits_to_keep = options.get("logits_to_keep", 0)
        positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        states = [outputs[index][:, positions].to(output.logits) for index in range(len(_LAYER_DEPTHS))]
        output.logits = torch.cat([output.logits, *states], dim=-1)
        return output

    with ExitStack() as hooks:
        for index, depth in enumerate(_LAYER_DEPTHS):

            def store_output(_: nn.Module, __: Any, output: Any, index: int = index) -> None:
                outputs[index] = output[0] if isinstance(output, tuple) else output

            hooks.enter_context(layers[max(int(depth * len(layers)), 1) - 1].register_forward_hook(store_output))
        hooks.enter_context(network.register_forward_hook(append_hidden_states, with_kwargs=True))
        yield


class CapturingDecodeLoop(DecodeLoop):
    """Runs under `capture_hidden_states`. Greedy and teacher-forced replies include their hidden states."""

    def configure_capture(
        self, hidden_size: int, forced_ids: Mapping[int, Sequence[list[int]]], temperatures: Sequence[float]
    ) -> None:
        """Configure the capture. `forced_ids` maps a request's index to the token ids of each of its samples."""
        self._state_width, self._temperatures = len(_LAYER_DEPTHS) * hidden_size, temperatures
        self._forced_ids = {
            int(offset) + sample_index: ids
            for item, offset in zip(self._items, self._sequence_offsets, strict=False)
            for sample_index, ids in enumerate(forced_ids.get(item.request_index, ()))
        }
        self._captured_steps: dict[int, list[Tensor]] = {}

    def _sample_tokens(self, logits: Tensor, sequences: Indices, rows: Indices) -> tuple[Indices, Any]:
        logits, states = logits[:, : -self._state_width], logits[:, -self._state_width :]
        tokens, logprobs = super()._sample_tokens(logits, sequences, rows)
        captured_indices = [
            n
            for n, sequence in enumerate(sequences.tolist())
            if sequence in self._forced_ids or self._streams[sequence] == GREEDY
        ]
        for index in captured_indices:
            if ids := self._forced_ids.get(int(sequences[index])):
                tokens[index] = ids[self._steps[sequences[index]]]
        captured_logits = logits[rows[captured_indices]].float()
        token_ids = torch.from_numpy(tokens[captured_indices]).to(captured_logits.device)[:, None]
        log_distribution = captured_logits.log_softmax(1)
        logprobs[captured_indices] = log_distribution.gather(1, token_ids)[:, 0].cpu().numpy()
        tempered = [
            (captured_logits / temperature).log_softmax(1).gather(1, token_ids) for temperature in self._temperatures
        ]
        entropies = torch.special.entr(log_distribution.exp()).sum(1, keepdim=True)
        captured = torch.cat([states[rows[captured_indices]].float(), entropies, *tempered], dim=1).cpu()
        for index, row in zip(captured_indices, captured, strict=True):
            self._captured_steps.setdefault(int(sequences[index]), []).append(row)
        return tokens, logprobs

    def _should_continue(self, index: int) -> bool:
        return (
            len(self._sequences[index].ids) < len(self._forced_ids[index])
            if index in self._forced_ids
            else super()._should_continue(index)
        )

    def _build_generation(self, index: int) -> Generation:
        sequence = self._sequences[index]
        reply = (
            self._tokenizer.build_generation(sequence.ids, sequence.logprobs, None, False)
            if index in self._forced_ids
            else super()._build_generation(index)
        )
        if index not in self._captured_steps or reply.cut_off:  # A truncated reply's last token has no hidden state.
            return reply
        count, captured = len(reply.tokens or ()), torch.stack(self._captured_steps[index]).numpy()
        # A step's hidden states belong to its input token, which precedes the token that it samples.
        states = captured[: count + 1, : self._state_width].reshape(
            -1, len(_LAYER_DEPTHS), self._state_width // len(_LAYER_DEPTHS)
        )
        pooled = np.stack([states[0], states[min(1, len(states) - 1) :].mean(axis=0), states[-1]])
        entropies, tempered = (
            captured[:count, self._state_width].tolist(),
            captured[:count, self._state_width + 1 :].copy(),
        )
        return reply._replace(
            inner=ReplyInternals(reply.tokens or (), reply.logprobs or (), entropies, pooled, tempered)
        )
