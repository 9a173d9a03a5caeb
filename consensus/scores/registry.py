"""The `@method` decorator, and lookup of built-in, custom and trained methods."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from consensus.core.errors import ConsensusError, format_suggestion
from consensus.core.registry import get_object_name, hash_source, iter_package_members, resolve_component
from consensus.scores.evidence import (
    JUDGE_REQUIREMENTS,
    SAMPLE_DERIVED_REQUIREMENTS,
    SAMPLING_REQUIREMENTS,
    Requirement,
)
from consensus.scores.supervised import TrainedScore

_VERSION = 2
"""The default version of built-in scores, which all depend on answer extraction. A score can override it."""
_TEXT_VERSION = 4
"""The default version of built-in scores that also depend on text comparison."""
_DEFAULT_REQUIREMENTS = (Requirement.CLUSTERS, Requirement.FROM_ANSWER)


@dataclass(frozen=True, eq=False)
class Method:
    """A score function and its metadata. `method` documents the fields."""

    function: Callable[..., Any]
    name: str
    requirements: frozenset[Requirement]
    version: int | str
    about_answer: bool = False
    priority: int = 0
    default: bool = False
    on_request: bool = False
    asks: bool = False
    lower_is_surer: bool = False
    source: str = ""
    is_builtin: bool = False

    def __post_init__(self) -> None:
        if self.about_answer and self.lower_is_surer:
            raise ConsensusError(f"{self.name} sets both about_answer and lower_is_surer; return 1 - score instead")
        if not self.name.isidentifier() or self.name in ("all", "confidence", "raw_confidence"):
            raise ConsensusError(
                f"a score name must be an identifier other than all, confidence and raw_confidence, got {self.name!r}; "
                "define a function with a name of its own"
            )
        vars(self).update(__module__=getattr(self.function, "__module__", ""), __doc__=inspect.getdoc(self.function))

    @property
    def trained_score(self) -> TrainedScore | None:
        return self.function if isinstance(self.function, TrainedScore) else None

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def method(*needs: Any, **description: Any) -> Callable[[Callable[..., Any]], Method]:
    """Declare a score function's requirements and metadata.

    Use it bare, as `@method`, or with arguments, as in `@method("clusters", lower_is_surer=True)`. The function takes
    an `Evidence` and returns a number, or None if the score is undefined.

    Args:
        *needs: The inputs that the score requires, such as "clusters", "answer_logprobs", "context" or "all_pairs".
            Each is a `Requirement` or its name in lowercase. The default is "clusters" and "from_answer".
        **description: Optional metadata:

            - `name`: The score's name. Defaults to the function's name.
            - `version`: Identifies the definition, so that stored scores from another one are recomputed. For a custom
              score, it defaults to a hash of the function's source.
            - `lower_is_surer`: Whether lower values indicate a correct answer.
            - `about_answer`: Whether the score is in [0, 1] and rates the answer, not only the samples. Only such a
              score can be a record's `confidence`.
            - `priority`: The `about_answer` score with the highest priority becomes `confidence`.
            - `default`: Whether the score is computed when no methods are specified.
            - `on_request`: Whether `all` excludes the score.
            - `asks`: Whether the function takes a `ModelProvider` and a batch of records instead of an `Evidence`.
            - `source`: The publication that defines the score.

    Returns:
        A decorator that converts the function to a `Method`, or the `Method` itself if used bare.

    Raises:
        ConsensusError: If a requirement is unknown, the name is reserved or not an identifier, or both `about_answer`
            and `lower_is_surer` are set.
    """
    if len(needs) == 1 and callable(needs[0]):
        return method(**description)(needs[0])
    requirement_by_name = {requirement.name.lower(): requirement for requirement in Requirement}
    for unknown in {
        requirement for requirement in needs if not isinstance(requirement, Requirement)
    } - requirement_by_name.keys():
        raise ConsensusError(
            "needs contains the unknown requirement "
            f"{unknown!r}{format_suggestion(str(unknown), list(requirement_by_name))}"
        )
    requirements = {
        requirement if isinstance(requirement, Requirement) else requirement_by_name[requirement]
        for requirement in needs or _DEFAULT_REQUIREMENTS
    }
    requirements |= {Requirement.SAMPLES} if requirements & SAMPLE_DERIVED_REQUIREMENTS else set()

    def build_method(function: Callable[..., Any]) -> Method:
        is_builtin = str(getattr(function, "__module__", "")).startswith(f"{__package__}.")
        version = _TEXT_VERSION if requirements & (JUDGE_REQUIREMENTS | SAMPLING_REQUIREMENTS) else _VERSION
        defaults: dict[str, Any] = {
            "name": get_object_name(function),
            "version": version if is_builtin else hash_source(function),
        }
        return Method(function, requirements=frozenset(requirements), is_builtin=is_builtin, **defaults | description)

    return build_method


@cache
def get_builtin_methods() -> dict[str, Method]:
    """Return the built-in methods by name, in descending priority."""
    methods = [value for _, value in iter_package_members(str(__package__)) if isinstance(value, Method)]
    return {candidate.name: candidate for candidate in sorted(methods, key=lambda candidate: -candidate.priority)}


def resolve_method(spec: Any) -> Method:
    if isinstance(spec, Path) or (isinstance(spec, str) and spec not in get_builtin_methods() and Path(spec).is_dir()):
        trained_score = TrainedScore.from_directory(Path(spec))
        return Method(
            trained_score,
            trained_score.name,
            frozenset(),
            trained_score.version,
            about_answer=True,
            priority=80,
            asks=True,
        )
    resolved = resolve_component(spec, "method", get_builtin_methods())
    if not callable(resolved):
        raise ConsensusError(f"the method {spec} must be a function of the evidence, got {type(resolved).__name__}")
    candidate = resolved if isinstance(resolved, Method) else method()(resolved)
    if get_builtin_methods().get(candidate.name, candidate) is not candidate:
        raise ConsensusError(f"the name {candidate.name} belongs to a built-in method; rename the custom method")
    return candidate


def select_confidence_method(methods: Mapping[str, Method], scores: Mapping[str, float | None]) -> str | None:
    """Return the name of the method that provides `confidence` without a policy. `methods` is sorted by priority."""
    return next(
        (name for name, candidate in methods.items() if candidate.about_answer and scores.get(name) is not None), None
    )
