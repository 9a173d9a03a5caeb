"""Provenance of a record's results, and the staleness rule that rescoring, resuming and policies share.

Each stage describes its inputs with one struct. Their union, by stored key, is a `Provenance`. A result is stale if
its provenance and the expected one differ in a field that both have.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import astuple

from consensus.core.errors import ConsensusError
from consensus.core.records import Kind
from consensus.core.requests import NO_TRUNCATION
from consensus.data.answer_sources import are_system_prompts_templated
from consensus.scores.evidence import JUDGE_REQUIREMENTS, SAMPLING_REQUIREMENTS, Requirement
from consensus.scores.registry import get_builtin_methods

type Provenance = dict[str, Any]

COMPARISONS_VERSION = ("the comparisons", 4)
"""The key and version of the clustering and claim-checking algorithms, for any judge."""
GRADER_VERSION = ("the grader", 3)

_PROMPT_SETTINGS = ("kind", "prompt", "shots", "examples", "max_tokens")
_SETTINGS_BY_FIELD = dict.fromkeys(("prompt", "shots", "max_tokens"), _PROMPT_SETTINGS) | {
    "revision": ("model", "engine"),
    "backend": ("backend", "base_url"),
    "meaning": ("cluster", "nli_model", "embedding_model", "grounding_model"),
    "assessor": ("model",),
    "grader": ("grader", "judge_model"),
}
"""The settings that determine each field. Any other field is determined by the setting of the same name."""
SYSTEM_PROMPT_KEY, _SECOND_MODEL_KEY = "the system prompt", "the second model"
_POLICY_KEYS = (
    *("source", "kind", "answer", "meaning", "assessor", SYSTEM_PROMPT_KEY, "samples", "k", _SECOND_MODEL_KEY),
    *("second_k", "top_p", "top_k", "model", "revision", "chat", "prompt", "shots", "max_tokens", "debias"),
    "temperature",
)
"""The fields that affect the distribution of scores, in the order that a policy stores and fingerprints them."""


class StageProvenance(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The inputs that determined one stage's results. A field that is None is unknown."""

    outputs: ClassVar[frozenset[Requirement] | None] = frozenset()
    """The score requirements that this stage supplies. None means that every score depends on it."""

    @classmethod
    def get_keys(cls) -> tuple[str, ...]:
        return cls.__struct_encode_fields__

    @classmethod
    def affects_score(cls, score: str, methods: Mapping[str, Any]) -> bool:
        """Return whether `score` depends on this stage. One that is not in `methods` may depend on any."""
        return cls.outputs is None or bool(
            cls.outputs & (methods[score].requirements if score in methods else cls.outputs)
        )

    def to_dict(self) -> Provenance:
        return {key: value for key, value in zip(self.get_keys(), astuple(self), strict=True) if value is not None}


class AnswerProvenance(StageProvenance, frozen=True, kw_only=True):
    outputs = None

    source: Literal["records", "a table"] | None = None
    answer: Literal["user", "greedy", "majority"] | None = None
    system_prompt_hash: str | None = msgspec.field(default=None, name=SYSTEM_PROMPT_KEY)
    kind: Kind | None = None
    chat: bool | None = None
    debias: bool | None = None
    model: str | None = None
    revision: str | None = None
    backend: str | None = None
    shots: int | None = None
    max_tokens: int | None = None
    prompt: str | None = None


class SamplingProvenance(StageProvenance, frozen=True, kw_only=True):
    outputs = SAMPLING_REQUIREMENTS

    samples: str | None = None
    k: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None


class ComparisonProvenance(StageProvenance, frozen=True, kw_only=True):
    outputs = JUDGE_REQUIREMENTS

    meaning: str | None = None
    language: str | None = None


class SelfEvaluationProvenance(StageProvenance, frozen=True, kw_only=True):
    outputs = frozenset({Requirement.MODEL})

    assessor: str | None = None


class SecondModelProvenance(StageProvenance, frozen=True, kw_only=True):
    outputs = frozenset({Requirement.SECOND})

    second_model: str | None = msgspec.field(default=None, name=_SECOND_MODEL_KEY)
    second_k: int | None = None


class GradingProvenance(StageProvenance, frozen=True, kw_only=True):
    grader: str | None = None


SCORING_STAGES = (ComparisonProvenance, SelfEvaluationProvenance, SecondModelProvenance)
STAGES = (AnswerProvenance, SamplingProvenance, *SCORING_STAGES, GradingProvenance)
GENERATION_FIELDS = frozenset({*AnswerProvenance.get_keys(), *SamplingProvenance.get_keys()})
"""If one of these fields is stale, so are the generated replies and everything derived from them."""


def merge_stages(*stages: StageProvenance) -> Provenance:
    """Return the known fields of `stages` by stored key. A later stage overrides an earlier one."""
    return {key: value for stage in stages for key, value in stage.to_dict().items()}


def get_field_settings(name: str) -> tuple[str, ...]:
    return _SETTINGS_BY_FIELD.get(name, (name,))


def find_stale_fields(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """Return the fields of `expected` that `stored` has with a different value."""
    return [field for field, value in expected.items() if stored.get(field, value) != value]


def get_explicit_provenance_fields(explicit_settings: Collection[str]) -> frozenset[str]:
    """Return the provenance fields that explicitly set options determine. A default never invalidates a result."""
    return frozenset(
        key
        for stage in STAGES
        for name, key in zip(stage.__struct_fields__, stage.get_keys(), strict=True)
        if any(setting in explicit_settings for setting in get_field_settings(name))
    )


def format_version_key(name: str) -> str:
    return f"the version of {name}"


def is_current(meta: Mapping[str, Any], name: str, version: int) -> bool:
    return not find_stale_fields({name: 1} | meta.get("versions", {}), {name: version})


def read_provenance(meta: Mapping[str, Any], scores: Iterable[str] = ()) -> Provenance:
    """Return the provenance in a record's stored `meta`, with the versions of `scores`."""
    versions = meta.get("versions", {})
    provenance = merge_stages(
        AnswerProvenance(
            source="records" if "checksums" in meta else "a table",  # Only an estimator writes checksums.
            kind=meta.get("kind"),
            answer=meta.get("answer"),
            system_prompt_hash=meta.get("system"),
        ),
        SamplingProvenance(
            samples={"user": "imported", "model": "drawn"}.get(meta.get("samples", "")), k=meta.get("samples_used")
        ),
        ComparisonProvenance(meaning=meta.get("meaning"), language=meta.get("language")),
        SelfEvaluationProvenance(assessor=meta.get("assessor")),
        SecondModelProvenance(
            second_model=meta["second"]["model"] if "second" in meta else "imported" if "second_used" in meta else None,
            second_k=meta.get("second_used"),
        ),
        GradingProvenance(grader=meta.get("correct") if "graded" in meta else None),
    )
    provenance |= {
        key: value for key, value in _add_truncation_defaults(meta.get("sampling", {})).items() if value is not None
    }
    names = [name for name in scores if name in versions or name in get_builtin_methods()] + [GRADER_VERSION[0]] * (
        "graded" in meta
    )
    return provenance | {format_version_key(name): versions.get(name, 1) for name in names}


def collect_origins(rows: Sequence[Mapping[str, Any]], inputs: Sequence[str]) -> list[Provenance]:
    """Return the distinct provenances of the scores `inputs`, restricted to the fields that a policy depends on."""
    origins, is_templated = {}, are_system_prompts_templated([row["meta"].get("system") for row in rows])
    for row in rows:
        meta = row["meta"]
        if meta.get("samples_used", float("inf")) < meta.get("sampling", {}).get("k", 0):
            raise ConsensusError(
                "some rows stopped sampling early; calibrate on rows that were scored without a policy"
            )
        provenance = read_provenance(meta, (name for name in inputs if name in row["confidence_by"]))
        if is_templated:
            provenance.pop(SYSTEM_PROMPT_KEY, None)
        origins[tuple(provenance.items())] = provenance
    return list(
        {
            tuple(origin.items()): origin
            for origin in (_select_policy_fields(origin, inputs) for origin in origins.values())
        }.values()
    )


def find_closest_origin(origins: Sequence[Provenance], provenance: Provenance) -> tuple[Provenance, list[str]]:
    """Return the one of a policy's `origins` that differs least from `provenance`, and the fields that differ."""
    mismatches = (
        (origin, [field for field in find_stale_fields(provenance, origin) if _is_relevant(field, origin, provenance)])
        for origin in map(_add_truncation_defaults, origins)
    )
    return min(mismatches, key=lambda mismatch: len(mismatch[1]))


def require_matching_origin(origins: Sequence[Provenance], provenance: Provenance) -> None:
    """Raise `ConsensusError` unless `provenance` matches one of a policy's `origins`."""
    origin, stale_fields = find_closest_origin(origins, provenance)
    if stale_fields:
        differences = "; ".join(f"{field} is {provenance[field]!r}, not {origin[field]!r}" for field in stale_fields)
        only_versions = all(field.startswith(format_version_key("")) for field in stale_fields)
        remedy = "score the labelled file again, then calibrate" if only_versions else "match it, or calibrate again"
        raise ConsensusError(f"the policy was calibrated on other scores ({differences}); {remedy}")


def _is_relevant(field: str, origin: Provenance, provenance: Provenance) -> bool:
    """Return whether a difference in `field` changes the scores that `origin` describes.

    The default kinds of `question` rows and of `messages` rows differ in how replies are generated and compared with
    samples. A logged answer that is only checked against its context has the same claims under both.
    """
    if field != "kind" or origin.get("answer") != "user" or origin.keys() & {"samples", _SECOND_MODEL_KEY}:
        return True
    return {origin["kind"], provenance["kind"]} != {"short", "sentence"}


def _add_truncation_defaults(provenance: Provenance) -> Provenance:
    """Fill in `top_p` and `top_k`, which are not stored at their defaults."""
    return NO_TRUNCATION._asdict() | provenance if "temperature" in provenance else provenance


def _select_policy_fields(provenance: Provenance, inputs: Sequence[str]) -> Provenance:
    if provenance["source"] == "a table":
        return {"source": "a table"}
    computed_inputs = [name for name in inputs if format_version_key(name) in provenance]
    stages = [
        stage for stage in STAGES if any(stage.affects_score(name, get_builtin_methods()) for name in computed_inputs)
    ]
    stages += [AnswerProvenance, ComparisonProvenance] if provenance.get("answer") == "majority" else [AnswerProvenance]
    keys = [key for key in _POLICY_KEYS if key in provenance and any(key in stage.get_keys() for stage in stages)]
    return {key: provenance[key] for key in (*keys, *map(format_version_key, computed_inputs))}
