import math

import pytest

from consensus import Backend, Estimator, Generation, Replies
from consensus.text.extraction.entity import find_entity_start

TOKENS, LOGPROBS = ("It", " was", " written", " by", " Jan", "e", " Austen", "."), [-0.1] * 4 + [-2.0] + [-0.1] * 3


@pytest.mark.parametrize(
    ("question", "answer", "entity"),
    [
        ("What is the capital of Peru?", "The capital of Peru is Lima.", "Lima"),
        ("Who wrote Emma?", "I think Emma was probably written by **Jane Austen**.", "Jane"),
        ("When did it sink?", "It's said to have sunk in 1912.", "1912"),
        ("What do pandas eat?", "Pandas eat bamboo.", "bamboo"),
        ("Which band?", "The Beatles", "Beatles"),
        ("Is Lima in Peru?", "Yes, like Cusco.", "Yes"),
        ("Is Lima or Quito larger?", "It is Lima.", "Lima"),
        ("Who?", "", ""),
    ],
)
def test_entity_start_skips_prefix(question, answer, entity):
    assert answer[find_entity_start(question, answer) :].startswith(entity)


class VerboseBackend(Backend):
    has_logprobs = True

    def generate(self, requests, temperature):
        return [Replies(Generation("".join(TOKENS), TOKENS, tuple(LOGPROBS)), []) for _ in requests]


def test_entity_token_probability_requires_tokens():
    [generated] = Estimator(backend=VerboseBackend, methods="first_token_probability").score("Who wrote Emma?")
    row = {"question": "Who wrote Emma?", "answer": "".join(TOKENS)}
    objects = [{"token": token, "logprob": logprob} for token, logprob in zip(TOKENS, LOGPROBS, strict=True)]
    bare = {"answer": "Jane Austen", "answer_logprobs": [-2.0, -0.1]}
    rows = [row | {"answer_logprobs": objects}, row | bare, row | {"answer_logprobs": LOGPROBS}]
    estimator = Estimator(methods="entity_token_probability", answer_is="model")
    scores = [
        record.confidence_by["entity_token_probability"]
        for record in estimator.score([generated]) + estimator.score(rows)
    ]
    assert scores == [math.exp(-2)] * 3 + [None]
