"""A deterministic offline backend for tests, with a known accuracy."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from consensus.backends.base import Backend
from consensus.core.config import Settings
from consensus.core.errors import ConsensusError, RowError
from consensus.core.records import Generation, Question, Record
from consensus.core.requests import Labels, Prompt, Replies, Request
from consensus.core.seeding import hash_to_uniform, sample_indices
from consensus.text.extraction.choices import CHOICE_LETTERS
from consensus.text.matching.equivalence import compute_answer_key

_DISTRACTORS = ("Alderwick", "Brindlemoor", "Corvane", "Dunmarrow", "Eskerholt", "Fenwhistle", "Gorsedale", "Hathersby")


class _AnswerDistribution(NamedTuple):
    answers: Sequence[str]
    """The greedy answer, followed by the alternatives."""
    probabilities: Sequence[float]


class MockBackend(Backend):
    """A deterministic backend for tests, which needs no model or network.

    A sample equals the greedy answer with probability `chance(question)`, and the greedy answer is the first reference
    answer with the same probability, so agreement is calibrated by construction.

    Args:
        accuracy: The mean of `chance` over questions, in [0, 1].
        model: The model name. Mocks with different names have the same `chance` but independent outcomes.

    Raises:
        ConsensusError: If `accuracy` is outside [0, 1].
    """

    name = "mock"
    has_logprobs = supports_full_replay = True
    batch_size = 1024

    def __init__(self, accuracy: float = 0.7, model: str | None = None) -> None:
        if not 0 <= accuracy <= 1:
            raise ConsensusError(f"accuracy must be in [0, 1], got {accuracy}")
        self.accuracy = accuracy
        self.model = model or f"mock-{accuracy:g}"

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        mock = cls(model=settings.model if "model" in settings.explicit_fields else None)
        mock.truncation = settings.truncation
        return mock

    def chance(self, question: str) -> float:
        """Compute the probability that the greedy answer is correct.

        Args:
            question: The text of the question.

        Returns:
            A probability that depends only on `question` and `accuracy`.
        """
        return float(hash_to_uniform(f"chance {question}") ** (1 / self.accuracy - 1)) if self.accuracy else 0.0

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Replies | RowError]:
        return [self._generate_replies(request, temperature) for request in requests]

    def weigh(self, prompts: Sequence[Prompt], labels: Labels) -> list[list[float] | RowError]:
        return [self._compute_label_probabilities(prompt, len(labels)) for prompt in prompts]

    def _generate_replies(self, request: Request, temperature: float) -> Replies:
        prompt = request.prompt
        answers, probabilities = self._build_distribution(_get_question(prompt))
        replies = [
            self._format_reply(prompt, answer, probability)
            for answer, probability in zip(answers, probabilities, strict=True)
        ]
        indices = sample_indices(probabilities, temperature, request.seed, request.samples, self.truncation)
        return Replies(replies[0] if request.greedy else None, [replies[index] for index in indices])

    def _build_distribution(self, question: Question) -> _AnswerDistribution:
        correct_probability = self.chance(question.question)
        random_value = hash_to_uniform(f"luck {self.model} {question.question}")
        pool = question.choices or _DISTRACTORS
        offset = int(random_value * 2**20) % len(pool)
        references = question.answers or ()
        distractors = [answer for answer in (*pool[offset:], *pool[:offset]) if answer not in references][:5]
        answers = (
            [*references[:1], *distractors]
            if random_value < correct_probability
            else [*distractors[:1], *references[:1], *distractors[1:]]
        )
        return _AnswerDistribution(
            answers, [correct_probability, *[(1 - correct_probability) / max(len(answers) - 1, 1)] * (len(answers) - 1)]
        )

    def _format_reply(self, prompt: Prompt, answer: str, probability: float) -> Generation:
        if prompt.task == "choice":
            answer = CHOICE_LETTERS[(_get_question(prompt).choices or []).index(answer)]
        elif prompt.task == "verbalized":
            answer = f"{self._score_answer(prompt):.1f}"
        elif prompt.task == "judge":
            answer = "Yes" if self._score_answer(prompt) > 0.5 else "No"
        elif prompt.task == "cautious" and probability < 0.5:
            answer = "I don't know."
        logprob = math.log(max(probability, 1e-9))
        if prompt.task == "reasoning":
            return Generation(f"The answer is {answer}", ("The answer is ", answer), (0.0, logprob))
        return Generation(answer, (answer,), (logprob,))

    def _compute_label_probabilities(self, prompt: Prompt, count: int) -> list[float]:
        if prompt.task not in ("choice", "custom"):
            truth = self._score_answer(prompt)
            return [truth, 1 - truth]
        question = _get_question(prompt)
        probabilities = dict(zip(*self._build_distribution(question), strict=True))
        weights = [probabilities.get(choice, 0.0) for choice in question.choices or ()]
        return weights + [0.0] * (count - len(weights))

    def _score_answer(self, prompt: Prompt) -> float:
        """Return the probability of the answer in `prompt`. For a judge prompt, return its true correctness."""
        question = _get_question(prompt)
        answer_key = compute_answer_key(question.answer or "") if isinstance(question, Record) else ""
        if prompt.task == "judge":
            return float(answer_key in map(compute_answer_key, question.answers or ()))
        return sum(
            probability
            for answer, probability in zip(*self._build_distribution(question), strict=True)
            if compute_answer_key(answer) == answer_key
        )


def _get_question(prompt: Prompt) -> Question:
    return prompt.question or Question(id="", question=prompt.messages[-1]["content"])
