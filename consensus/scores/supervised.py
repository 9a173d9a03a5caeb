"""Load and apply a score trained by `consensus train`.

DIRECTORY/
    score.json                    metadata, provenance and hashes of the training questions
    probe.safetensors             the weights of a probe
    adapter_model.safetensors     the adapter of a tuned score, with peft's adapter_config.json
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import msgspec

from consensus.core.errors import ConsensusError, RowError, summarize_error
from consensus.core.records import Record, ReplyInternals, compute_digest
from consensus.data.templates import load_builtin_evaluation_template
from consensus.scores.model_provider import ModelProvider
from consensus.semantics.llm_queries import ScoreResults, compute_first_label_probability

FORMAT_VERSION = 1
METADATA_FILENAME, PROBE_FILENAME = "score.json", "probe.safetensors"
TOKEN_FEATURE_COUNT = 5

TrainedScoreKind = Literal["probe", "tuned", "temperature"]


class TrainedScore(msgspec.Struct, kw_only=True, dict=True):
    format: int = FORMAT_VERSION
    name: str
    kind: TrainedScoreKind
    model: str | None
    """The model that generated the training answers, if the records name it."""
    prompts: list[str]
    reader: str
    revision: str | None
    chat: bool
    temperature: float | None = None
    weights: str = ""
    """A hash of the weight files."""
    held_out: dict[str, dict[str, float | None]] = {}
    trained_on: list[str] = []

    @classmethod
    def from_directory(cls, directory: Path) -> TrainedScore:
        try:
            trained_score = msgspec.json.decode((directory / METADATA_FILENAME).read_bytes(), type=cls)
        except (OSError, ValueError) as error:
            raise ConsensusError(
                f"expected a complete score from `consensus train` in {directory}: {summarize_error(error)}"
            ) from error
        if trained_score.format > FORMAT_VERSION:
            raise ConsensusError(
                f"{directory} has format {trained_score.format}, expected at most {FORMAT_VERSION}; upgrade consensus"
            )
        if trained_score.weights != hash_weights(directory):
            raise ConsensusError(
                f"the weights in {directory} are not those that were trained (hash mismatch); train it again"
            )
        vars(trained_score)["directory"] = directory
        return trained_score

    @property
    def directory(self) -> Path:
        path: Path = vars(self)["directory"]
        return path

    @cached_property
    def version(self) -> str:
        return f"{compute_digest([self.kind, self.weights, self.temperature, self.reader]):016x}"[:8]

    def was_trained_on(self, record: Record) -> bool:
        return hash_question(record) in self._question_hashes

    def check_provenance(self, model: str | None, prompt: str) -> None:
        """Raise `ConsensusError` unless `model` and `prompt` match training. The weights do not transfer to others."""
        if self.model and model != self.model:
            received = f"answers by {model}" if model else "rows with no model name"
            raise ConsensusError(
                f"{self.name} was trained on answers by {self.model}, got {received}; set --model to match"
            )
        if prompt not in self.prompts:
            raise ConsensusError(
                f"{self.name} was trained under the prompt {self.prompts[0]}, got rows with the prompt {prompt}"
            )

    def __call__(self, models: ModelProvider, records: Sequence[Record]) -> ScoreResults:
        if self.kind == "tuned":
            return compute_first_label_probability(
                models.load_feature_extractor(self, tuned=True), load_builtin_evaluation_template("tuned"), records
            )
        compute_score: Callable[[ReplyInternals], float | None] = (
            self._apply_probe if self.kind == "probe" else _compute_scaled_probability
        )
        all_internals = models.compute_answer_internals(
            records, models.load_feature_extractor(self), [self.temperature] if self.temperature else ()
        )
        return [
            internals if isinstance(internals, RowError) else compute_score(internals) for internals in all_internals
        ]

    @cached_property
    def _question_hashes(self) -> frozenset[str]:
        return frozenset(self.trained_on)

    @cached_property
    def _probe(self) -> Any:
        from safetensors.numpy import load_file

        return load_file(self.directory / PROBE_FILENAME)

    def _apply_probe(self, internals: ReplyInternals) -> float:
        logit = float(
            compute_probe_features(internals).astype(float) @ self._probe["weights"] + self._probe["offset"][0]
        )
        return (1 + math.tanh(logit / 2)) / 2


def compute_probe_features(internals: ReplyInternals) -> Any:
    """Return `TOKEN_FEATURE_COUNT` token-probability features, followed by the flattened hidden states."""
    import numpy as np

    logprobs, entropies = internals.logprobs or [0.0], internals.entropies or [0.0]
    token_features = [fmean(logprobs), min(logprobs), logprobs[0], sum(logprobs), -fmean(entropies)]
    # Log-probabilities are heavy-tailed; the log transform keeps outliers from dominating the fit.
    return np.concatenate([np.log(0.05 - np.minimum(token_features, 0)), internals.states.ravel()], dtype=np.float32)


def hash_question(record: Record) -> str:
    return f"{compute_digest([' '.join(record.question.casefold().split()), record.context, record.choices]):016x}"


def hash_weights(directory: Path) -> str:
    files = [directory / PROBE_FILENAME, directory / "adapter_model.safetensors"]
    return "".join(sha256(file.read_bytes()).hexdigest()[:16] for file in files if file.exists())


def _compute_scaled_probability(internals: ReplyInternals) -> float | None:
    return math.exp(internals.tempered.mean()) if internals.tokens else None
