"""The in-process backend for transformers models, on CUDA, MPS or the CPU."""

from collections.abc import Sequence

from consensus.backends.base import LocalBackend
from consensus.core.config import Settings
from consensus.core.errors import RowError
from consensus.core.requests import Labels, Prompt, Replies, Request, Rounds


class TransformersBackend(LocalBackend):
    name = "transformers"
    supports_hidden_states = True

    @classmethod
    def get_priority(cls, settings: Settings) -> int:
        return 1

    def load(self) -> None:
        from consensus.inference.engine.llm_engine import LLMEngine

        if not hasattr(self, "engine"):  # An LLM judge that shares this backend loads it too.
            self.engine = LLMEngine(self.settings)
        self.chat, self.batch_size, self.precision = self.engine.chat, self.engine.batch_size, self.engine.precision

    def close(self) -> None:
        del self.engine

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        return self.engine.generate(requests, temperature)

    def generate_in_rounds(
        self, requests: Sequence[Request], temperature: float, rounds: Rounds
    ) -> list[Replies | RowError]:
        # An LLM judge may call this engine between rounds, which it cannot do while sequences are paused.
        if self.engine.can_pause_sequences and self.settings.cluster != "llm":
            return self.engine.generate(requests, temperature, rounds)
        return super().generate_in_rounds(requests, temperature, rounds)

    def weigh(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        return self.engine.compute_label_probabilities(prompts, labels)
