"""Use a language model to judge answer equivalence and claim support."""

import threading
from collections.abc import Sequence
from typing import Self

from consensus.backends import select_backend
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import Record
from consensus.core.relations import Pair, Relation
from consensus.core.requests import Prompt, Request
from consensus.data.templates import load_evaluation_templates
from consensus.semantics.judge import Judge, relate_with_rules
from consensus.text.polarity import parse_yes_no
from consensus.text.reasoning_tags import strip_reasoning
from consensus.text.tokenization import split_words

_VERDICTS = ("Yes", "No", "Unknown")
_MIN_VERDICT_MASS = 0.05
"""If the verdict tokens have less total probability, the reply does not start with a verdict."""


class LLMJudge(Judge):
    tells_entailment = compares_values = supports_zero_shot = True

    def __init__(self, settings: Settings) -> None:
        model = settings.judge_model or settings.model
        self.backend = select_backend(settings.copy_for_model(model))
        if self.backend.accepts_model and not settings.explicit_fields & {"model", "judge_model"}:
            raise ConsensusError(
                "--cluster llm requires an explicit, capable model, got none; set --judge-model or --model"
            )
        self._template = load_evaluation_templates(settings)("entails")
        self.name = f"llm:{self.backend.model}{self._template.version_suffix}"
        self.models = {"judge_model": model} if self.backend.gpu_count else {}
        self._lock = threading.Lock()

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(settings)

    def load(self) -> None:
        self.backend.load()

    def relate(self, pairs: Sequence[Pair]) -> list[Relation | RowError]:
        return relate_with_rules(
            pairs,
            lambda unresolved: self.check_support(
                [(self.format_claim(q, a), self.format_claim(q, b)) for q, a, b in unresolved]
            ),
        )

    def check_support(self, claims: Sequence[tuple[str, str]]) -> list[Relation | RowError]:
        distinct = list(dict.fromkeys(claims))
        rows = (Record(id="", question=claim, context=passage) for passage, claim in distinct)
        prompts = [prompt for row in rows if isinstance(prompt := self._template.render_prompt(row), Prompt)]
        with self._lock:
            relations = dict(
                zip(
                    distinct,
                    map(_to_relation, self._compute_verdict_probabilities(prompts) if prompts else ()),
                    strict=True,
                )
            )
        return [relations[claim] for claim in claims]

    def _compute_verdict_probabilities(self, prompts: Sequence[Prompt]) -> list[list[float] | RowError]:
        if self.backend.supports_label_probabilities:
            return self.backend.weigh(prompts, [(word, word.lower(), word.upper()) for word in _VERDICTS])
        probabilities: list[list[float] | RowError] = []
        for reply in self.backend.generate([Request(prompt) for prompt in prompts], 1.0):
            if isinstance(reply, RowError):
                probabilities.append(reply)
            else:
                text = strip_reasoning(reply.greedy.text if reply.greedy else "")
                verdict, is_unknown = parse_yes_no(text), split_words(text)[:1] == ("unknown",)
                probabilities.append([float(verdict is True), float(verdict is False), float(is_unknown)])
        return probabilities


def _to_relation(probabilities: list[float] | RowError) -> Relation | RowError:
    if isinstance(probabilities, RowError):
        return probabilities
    if (total := sum(probabilities)) < _MIN_VERDICT_MASS:
        return RowError("expected a verdict from the judge model, but it answered none of yes, no and unknown")
    return Relation(
        round(probabilities[0] / total, 4), probabilities[1] / total, probabilities[0] == max(probabilities)
    )
