"""The record schema, and its serialization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, NotRequired, Required, TypedDict

import msgspec

FORMAT = 2
"""The version of the record format. Format 1 is the same, with fewer of the optional keys in `meta`."""

Kind = Literal["short", "sentence", "choice", "reasoning", "long"]


class Message(TypedDict):
    role: str
    content: str
    name: NotRequired[str]
    tool_calls: NotRequired[list[Any]]
    tool_call_id: NotRequired[str]
    function_call: NotRequired[dict[str, Any]]
    parts: NotRequired[list[Any]]
    """The logged content parts, if any of them is not text."""


@dataclass(frozen=True, eq=False)
class ReplyInternals:
    """A local model's internals for one generated or teacher-forced reply, excluding the end token."""

    tokens: Sequence[str]
    logprobs: Sequence[float]
    entropies: Sequence[float]
    """The entropy of the next-token distribution at each step."""
    states: Any
    """[position, layer, hidden size]. The positions are the last prompt token, the reply's mean and its last token."""
    tempered: Any = None
    """[token, temperature]: the log-probabilities at each requested temperature."""


class ModelInternals(NamedTuple):
    """The model internals that the selected scores need. They are never stored."""

    answer: ReplyInternals | None = None
    samples: Sequence[ReplyInternals] = ()
    attention: Any = None
    """[layer, head, token]: attention from each answer token after the first to the preceding token."""


class Generation(NamedTuple):
    """One reply of a model.

    Attributes:
        text: The decoded reply.
        tokens: The text of each token, excluding the end token, or None if unavailable.
        logprobs: The log-probability of each of `tokens` at temperature 1, or None if unavailable.
        cut_off: Whether the reply reached the token limit.
        inner: Hidden states, if the request asked a local model for them.
    """

    text: str
    tokens: tuple[str, ...] | None = None
    logprobs: tuple[float, ...] | None = None
    cut_off: bool = False
    inner: ReplyInternals | None = None


class Citation(TypedDict, total=False):
    """A claim's verdict against the context, with its evidence `passages[passage][start:end]` if there is any."""

    verdict: Required[Literal["supported", "contradicted", "not mentioned"]]
    passage: int
    start: int
    end: int
    text: str


class Sentence(TypedDict):
    """One claim of an answer: `answer[start:end]`."""

    text: str
    start: int
    end: int
    confidence: float
    by_context: NotRequired[float]
    by_samples: NotRequired[float]
    """Support from the samples. Omitted for the main claim, which is scored by clustering."""
    by_second: NotRequired[float]
    """Support from the second model's samples."""
    evidence: NotRequired[Citation]
    spans: NotRequired[list[list[int]]]
    """The characters that the context does not support, each as `[start, end]` in the answer."""


class SamplingMeta(TypedDict):
    """The parameters that determine the prompt and the generated replies."""

    backend: str
    model: str
    revision: str | None
    chat: bool
    prompt: str
    shots: int
    max_tokens: int
    debias: bool
    k: int
    temperature: float
    seed: int
    top_p: NotRequired[float]
    top_k: NotRequired[int]
    """`top_p` and `top_k` are omitted at their defaults."""


class SecondModelMeta(TypedDict):
    """The model that generated `second_samples`, and its token usage."""

    model: str
    revision: str | None
    prompt_tokens: int
    completion_tokens: int
    """Counted separately from the primary model's, since the prices differ."""


class Meta(TypedDict, total=False):
    """A record's provenance and token usage."""

    format: int
    answer: Literal["user", "greedy", "majority"]
    samples: Literal["user", "model"]
    sampling: SamplingMeta
    samples_used: int
    second: SecondModelMeta
    second_used: int
    cut_off: int
    prompt_tokens: int
    completion_tokens: int
    cost: float
    cached: bool
    entity_token: int
    """The index in `answer_logprobs` of the entity's first token, if other words precede it."""
    system: str
    """A hash of the system prompt among `messages`."""
    assessor: str
    meaning: str
    language: Literal["not English"]
    correct: str
    verdict: bool
    graded: int
    confidence_from: str
    policy: str
    checksums: list[int]
    line: int
    versions: dict[str, int | str]
    """The version of each score, of "the comparisons" and of "the grader". A missing key means version 1."""
    lower_is_surer: list[str]
    trained: list[str]
    """The learned scores whose training data included this question."""
    precision: dict[str, str]
    """The precision of each local model, under the keys "sampling", "meaning" and "assessor"."""


class Question(msgspec.Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    id: str
    question: str
    messages: list[Message] | None = None
    context: str | None = None
    choices: list[str] | None = None
    answers: list[str] | None = None
    extra: dict[str, Any] = {}


class Record(Question, frozen=True, kw_only=True):
    """A question with its answer, samples, scores and provenance. Fields cannot be reassigned.

    Attributes:
        id: Identifies the row, and with the seed determines its samples.
        question: The question's text.
        messages: The messages of a logged chat request.
        context: The passages that the answer should be grounded in, concatenated.
        choices: The options of a multiple-choice question.
        answers: The gold answers. An empty list means that the question is unanswerable.
        extra: The input row's other columns.
        answer: The input's answer, else the greedy reply, else the majority sample.
        samples: The sampled answers.
        answer_logprobs: The log-probability of each token of `answer`.
        sample_logprobs: The token log-probabilities of each sample.
        second_samples: A second model's answers.
        answer_reply: For the kind "reasoning", the whole reply that `answer` was extracted from.
        sample_replies: Likewise for `samples`.
        verbalized_reply: The unmodified reply that the score `verbalized` was parsed from.
        choice_probs: The model's probability for each of `choices`.
        clusters: The semantic cluster index of each sample.
        answer_cluster: The index of the answer's cluster, if it belongs to one.
        entailment: The probability that the answer entails each sample.
        sentences: The answer's claims, each with its character range, confidence and evidence.
        vote: The majority answer, for the kinds "choice" and "reasoning".
        vote_correct: The label of `vote`.
        entropy: The "discrete" and, given log-probabilities, "semantic" entropy of the clusters, in nats.
        confidence_by: Each method's score, or None where the row lacks the method's inputs.
        confidence: The best available method's score or, under a policy, the calibrated probability.
        refused: Whether the answer is empty or a refusal.
        correct: The user's or the grader's label.
        decision: "answer" or "abstain" under a policy.
        error: Why the row failed. A failed row has no confidence.
        meta: Provenance and token usage; see docs/formats.md.
        kind: The kind of answer, which selects the prompt and the answer extraction.
        labels: The data set's labels for `choices`, if they are not A, B, C.
        passage_ends: The end offset of each passage in `context`, if there are several.
        request_options: A logged request's parameters other than `messages`, such as `tools`.
        retry: Whether `error` is transient, so that a resumed job retries the row.
    """

    answer: str | None = None
    samples: list[str] | None = None
    answer_logprobs: list[float] | None = None
    sample_logprobs: list[list[float]] | None = None
    second_samples: list[str] | None = None
    answer_reply: str | None = None
    sample_replies: list[str] | None = None
    verbalized_reply: str | None = None
    choice_probs: list[float] | None = None
    clusters: list[int] | None = None
    answer_cluster: int | None = None
    entailment: list[float] | None = None
    sentences: list[Sentence] | None = None
    vote: str | None = None
    vote_correct: bool | None = None
    entropy: dict[str, float] = {}
    confidence_by: dict[str, float | None] = {}
    confidence: float | None = None
    refused: bool = False
    correct: bool | None = None
    decision: Literal["answer", "abstain"] | None = None
    error: str | None = None
    meta: Meta = msgspec.field(default_factory=Meta)
    kind: Kind | None = None
    labels: list[str] | None = None
    passage_ends: list[int] | None = None
    request_options: dict[str, Any] | None = None
    retry: bool = False

    @property
    def sampled_by(self) -> str | None:
        """The name of the model that an estimator sampled for this record, or None."""
        return self.meta["sampling"]["model"] if "sampling" in self.meta else None

    @property
    def stored_meta(self) -> dict[str, Any]:
        """`meta` as it is serialized, including `kind` and the other fields that are stored in it."""
        return {**self.meta, **{name: value for name in META_FIELDS if (value := getattr(self, name))}}

    def to_dict(self) -> dict[str, Any]:
        """Convert the record to its stored form.

        Returns:
            One flat dict of the fields and the columns in `extra`. Fields that are None are omitted, except `answer`,
            `confidence`, `correct`, `decision` and `error`.
        """
        fields = msgspec.structs.asdict(self) | {"meta": self.stored_meta}
        stored = {
            name: value
            for name, value in fields.items()
            if (value is not None and name in FIELDS) or name in _ALWAYS_STORED
        }
        return stored | self.extra

    def meanings(self) -> list[tuple[str, float]]:
        """Summarize the semantic clusters of the samples.

        Returns:
            Each cluster's most frequent sample and its fraction of the samples, largest cluster first.
        """
        return summarize_clusters(self.samples, self.clusters)


class WorkingRecord(Record, frozen=True, kw_only=True):
    """A record with the state that it has only between an estimator's first and last stage."""

    token_usage: list[tuple[int, int]] = []
    """The prompt and completion token counts of each request. Backends append to it, and copies share it."""
    internals: ModelInternals = ModelInternals()


META_FIELDS = ("kind", "labels", "passage_ends", "request_options", "retry")
"""These fields are stored in `meta`, so that they cannot collide with the user's columns."""
FIELDS = frozenset(Record.__struct_fields__) - {"extra", *META_FIELDS}
_ALWAYS_STORED = frozenset({"answer", "confidence", "correct", "decision", "error"})

replace = msgspec.structs.replace
decode = msgspec.json.decode
encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)).encode
"""Encodes JSON. A value of an unsupported type, as in the user's columns, becomes a list or a string."""


def to_working_record(record: Record, **changes: Any) -> WorkingRecord:
    return WorkingRecord(**msgspec.structs.asdict(record) | changes)


def get_internals(record: Record) -> ModelInternals:
    return record.internals if isinstance(record, WorkingRecord) else ModelInternals()


def mark_failed(record: Record, message: str, retryable: bool = False) -> Record:
    """Return `record` with `error` set and its scores cleared."""
    return replace(record, error=message, confidence=None, confidence_by={}, retry=retryable)


def add_version(meta: Meta, name: str, version: int) -> Meta:
    return meta | Meta(versions=meta.get("versions", {}) | {name: version})


def add_precision(meta: Meta, stage: str, precision: str | None) -> Meta:
    precisions = {name: value for name, value in (meta.get("precision", {}) | {stage: precision}).items() if value}
    return meta | Meta(precision=precisions) if precisions or "precision" in meta else meta


def clear_comparisons(record: Record) -> Record:
    """Return `record` without the fields that the judge's comparisons produced."""
    return replace(
        record,
        clusters=None,
        answer_cluster=None,
        entailment=None,
        sentences=None,
        entropy={},
        vote=None,
        vote_correct=None,
    )


def compute_digest(value: Any) -> int:
    """Return a 64-bit hash of a JSON-serializable value."""
    return int.from_bytes(blake2b(encode(value), digest_size=8).digest())


def is_scored(row: Mapping[str, Any]) -> bool:
    """Return whether `row` is a serialized `Record`."""
    meta = row.get("meta")
    return isinstance(meta, dict) and isinstance(meta.get("format"), int) and isinstance(row.get("confidence_by"), dict)


def is_stopped_before_sampling(meta: Mapping[str, Any]) -> bool:
    """Return whether early stopping decided the row from its answer's log-probabilities, before any sample."""
    return meta.get("samples_used") == 0


def summarize_clusters(samples: list[str] | None, clusters: list[int] | None) -> list[tuple[str, float]]:
    """Return each cluster's most frequent sample and its fraction. Without `clusters`, group by exact text."""
    members: dict[object, list[str]] = {}
    for label, sample in zip(clusters or samples or (), samples or (), strict=False):
        members.setdefault(label, []).append(sample)
    ranked = sorted(members.values(), key=len, reverse=True)
    return [(max(texts, key=texts.count), len(texts) / len(samples or ())) for texts in ranked]
