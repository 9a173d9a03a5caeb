"""The `Backend` interface, and the base classes for local models and user functions."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import Generation
from consensus.core.registry import call_user_code, get_object_name, hash_source
from consensus.core.requests import NO_TRUNCATION, Labels, Prompt, Replies, Request, Rounds, run_rounds
from consensus.text.reasoning_tags import strip_reasoning


def is_reasoning_only(text: str) -> bool:
    """Return whether `text` is empty, as after hidden reasoning, or has nothing outside its reasoning block."""
    return not text.isspace() and not strip_reasoning(text)


class Backend:
    """The interface to a language model.

    A subclass must implement `generate`. The constructor should be cheap: slow initialization belongs in `load`.

    Attributes:
        has_logprobs: Whether generations include token log-probabilities. If true, also implement `weigh`.
        batch_size: The number of rows per call that saturates the backend.
        concurrent: Whether this process can cluster the previous batch while the backend generates.
        batches_continuously: Whether concurrent calls are safe, and join the batch that is already running. If so,
            several threads call it with a few rows each.
        truncation: The top-p and top-k used for sampling. A backend that supports them copies them from the settings.
        chat: Whether prompts are formatted as chat messages.
        accepts_model: Whether it runs the model that `--model` names. If false, the backend determines the model.
        is_remote: Whether it only waits for a server, and therefore accepts concurrent calls.
        supports_hidden_states: Whether it can return hidden states and attention weights.
        supports_full_replay: Whether it supports a logged request's tools, response format and images.
        gpu_count: The number of GPUs that it uses, if any are available.
        precision: The name of the model's dtype, if known. Set by `load`.
    """

    accepts_model = False
    chat = True
    has_logprobs = False
    batch_size = 64
    concurrent = False
    batches_continuously = False
    is_remote = False
    supports_hidden_states = False
    supports_full_replay = False
    gpu_count = 0
    precision: str | None = None
    truncation = NO_TRUNCATION

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Create the backend, without loading it.

        Args:
            settings: The estimator's settings, including the model name and the sampling options.

        Returns:
            A new backend. The default implementation calls the constructor without arguments.
        """
        return cls()

    @classmethod
    def get_priority(cls, settings: Settings) -> int:
        """Rank this backend for `backend="auto"`.

        Args:
            settings: The estimator's settings.

        Returns:
            A priority. The built-in backend with the highest one is selected.
        """
        return 0

    @cached_property
    def name(self) -> str:
        """The backend's name, as stored in records."""
        return get_object_name(self)

    @cached_property
    def model(self) -> str:
        """The model's name, as stored in records."""
        return self.name

    @cached_property
    def revision(self) -> str | None:
        """The version of the model's weights or code, or None if it is unknown."""
        return None

    @property
    def supports_label_probabilities(self) -> bool:
        """Whether `weigh` returns label probabilities."""
        return self.has_logprobs

    def get_provenance(self) -> dict[str, Any]:
        """Describe what, besides the settings, must be unchanged for a job to resume.

        Returns:
            The provenance fields that the job stores and compares, by name.
        """
        return {"the revision of model": self.revision} if self.revision else {}

    def load(self) -> None:
        """Load the model. Called before the first request.

        Raises:
            ConsensusError: If the model cannot be loaded.
        """

    def close(self) -> None:
        """Free what `load` acquired. Called by `Estimator.close`; `load` is called again before any later request."""

    def check_health(self) -> None:
        """Check, without blocking, that the loaded backend can still serve requests.

        Raises:
            ConsensusError: If it has failed permanently.
        """

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        """Generate the greedy reply and the samples of each request.

        Apply no truncation other than `truncation`, and report log-probabilities from before the temperature.

        Args:
            requests: Each has a `prompt`, a `greedy` flag, the sample indices `samples`, and a `seed`. Sample `i`
                uses the seed `seed + i`.
            temperature: The sampling temperature. It does not apply to greedy replies.

        Returns:
            For each request, in order, its `Replies`, or a `RowError` if only that request failed.

        Raises:
            ConsensusError: If the failure affects every request.
        """
        raise NotImplementedError

    def generate_in_rounds(
        self, requests: Sequence[Request], temperature: float, rounds: Rounds
    ) -> list[Replies | RowError]:
        """Generate samples in rounds, for early stopping. The default calls `generate` once per round.

        Args:
            requests: As for `generate`.
            temperature: As for `generate`.
            rounds: The sample counts at which a request may stop, and the callback that selects those that continue.

        Returns:
            As for `generate`, with fewer samples for each request that stopped early.
        """
        return run_rounds(lambda parts: self.generate(list(parts.values()), temperature), requests, rounds)

    def weigh(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        """Compute the probability that the first token of the reply is each label.

        Args:
            prompts: The prompts to evaluate.
            labels: The spellings of each label. Their probabilities are summed.

        Returns:
            For each prompt, one probability per label, or a `RowError`. The default returns a `RowError` for each.
        """
        return [RowError(f"the {self.name} backend does not support label probabilities")] * len(prompts)


class LocalBackend(Backend):
    """A backend that loads the model's weights on this machine."""

    accepts_model = has_logprobs = True
    gpu_count = 1

    def __init__(self, settings: Settings) -> None:
        if settings.base_url:
            raise ConsensusError(f"a base URL requires the openai backend, got backend={self.name!r}")
        self.model, self.settings, self.truncation = settings.model, settings, settings.truncation

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings)

    @cached_property
    def revision(self) -> str:
        from consensus.inference.device import resolve_revision

        if self.settings.loaded:
            from consensus.inference.loader import compute_fingerprint

            return compute_fingerprint(self.settings.loaded.network)
        return resolve_revision(self.model, self.settings.engine)


class FunctionBackend(Backend):
    """Wraps a user's `function(messages, temperature, seed)`, which returns one reply as a string."""

    def __init__(self, function: Callable[..., str]) -> None:
        self._function = function
        self.name, self.revision = get_object_name(function), hash_source(function)

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        return [
            call_user_code(self.name, partial(self._generate_replies, request, temperature)) for request in requests
        ]

    def _generate_replies(self, request: Request, temperature: float) -> Replies:
        def call_function(temperature: float, seed: int) -> Generation:
            if not isinstance(text := self._function(request.prompt.to_messages(), temperature, seed), str):
                raise RowError(f"a reply must be a str, got {type(text).__name__}")
            return Generation(text)

        greedy = call_function(0.0, request.seed) if request.greedy else None
        return Replies(greedy, [call_function(temperature, request.seed + index) for index in request.samples])
