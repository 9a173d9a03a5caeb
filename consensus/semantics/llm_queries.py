"""Query a language model about each record with an evaluation template."""

from collections.abc import Callable, Sequence
from typing import Any

from consensus.backends.base import Backend
from consensus.core.errors import RowError
from consensus.core.masking import map_selected
from consensus.core.records import Record, replace
from consensus.core.requests import Prompt, Request
from consensus.data.templates import EvaluationTemplate
from consensus.semantics.answers import get_comparable_answer, get_comparable_samples
from consensus.text.reasoning_tags import strip_reasoning

type ScoreResults = Sequence[float | RowError | None]


def compute_first_label_probability(
    backend: Backend, template: EvaluationTemplate, records: Sequence[Record]
) -> ScoreResults:
    """Return the first label's probability, normalized over the labels. Each label sums over its spellings."""
    return [
        weights if isinstance(weights, RowError) else weights[0] / sum(weights) if sum(weights) else None
        for weights in _send_prompts(template, records, lambda prompts: backend.weigh(prompts, template.labels))
    ]


def generate_greedy_replies(
    backend: Backend, template: EvaluationTemplate, records: Sequence[Record]
) -> list[str | RowError]:
    """Return each record's reply without its reasoning block."""
    replies = generate_raw_replies(backend, template, records)
    return [reply if isinstance(reply, RowError) else strip_reasoning(reply) for reply in replies]


def generate_raw_replies(
    backend: Backend, template: EvaluationTemplate, records: Sequence[Record]
) -> list[str | RowError]:
    replies = _send_prompts(
        template, records, lambda prompts: backend.generate([Request(prompt) for prompt in prompts], 1.0)
    )
    return [reply if isinstance(reply, RowError) else reply.greedy.text if reply.greedy else "" for reply in replies]


def _send_prompts[T](
    template: EvaluationTemplate, records: Sequence[Record], send: Callable[[list[Prompt]], list[T]]
) -> list[T | RowError]:
    prompts: list[Any] = [
        template.render_prompt(replace(r, answer=get_comparable_answer(r), samples=get_comparable_samples(r)))
        for r in records
    ]
    return map_selected(send, prompts, [isinstance(prompt, Prompt) for prompt in prompts], prompts)
