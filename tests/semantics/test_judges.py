"""Each judge's logic, with stub models."""

import re

import numpy as np
import pytest

from consensus import Backend, ConsensusError, Estimator, Generation, Relation, Replies, RowError
from consensus.core.relations import DIFFERENT, SAME, CandidatePair, Pair
from consensus.semantics.judge import FunctionJudge, MultipleChoiceJudge
from consensus.semantics.judges.embedding import EmbeddingJudge
from consensus.semantics.judges.nli import NLIJudge


class StubClassifier:
    """A stub NLI model with word tokens. A premise entails a hypothesis if it contains the hypothesis's last word."""

    context_window, allows_approximation = 80, True

    def __init__(self):
        self.classified_pairs = []

    def get_token_offsets(self, text):
        return [word.start() for word in re.finditer(r"\S+", text)]

    def classify_pairs(self, pairs):
        self.classified_pairs += pairs
        verdicts = [second.split()[-1] in first.split() for first, second in pairs]
        return [
            RowError("bad") if "bad" in pair[0] else Relation(0.9 * entails, 0.05, entails)
            for pair, entails in zip(pairs, verdicts, strict=True)
        ]


@pytest.fixture
def nli():
    judge = NLIJudge("words")
    judge.classifier = StubClassifier()
    return judge


def test_nli_skips_rule_matches_and_cached_pairs(nli):
    pairs = [Pair("Which tree", "red oak", "oak"), Pair("Which tree", "Oak.", "oak"), Pair("Which tree", "3", "4")]
    assert nli.relate(pairs) == nli.relate(pairs) == [Relation(0.9, 0.05, True), SAME, DIFFERENT]
    assert nli.classifier.classified_pairs == [("Which tree? Answer: red oak", "Answer: oak")]


@pytest.mark.parametrize(
    ("pair", "expected_inputs"),
    [
        (CandidatePair("Which tree grows here?", "elm", "oak"), ["bare"]),
        (CandidatePair("Which tree grows here?", "an ox", "ox cart ox"), ["bare", "whole"]),
        (CandidatePair("Which tree grows here?", "Rubens", "Rubenshuis"), ["whole"]),
        (CandidatePair("Does a tree grow here?", "elm", "oak"), ["whole"]),
        (CandidatePair("Which?", "tall green elm", "small brown oak"), ["whole"]),
        (Pair("Which tree grows here?", "elm", "oak"), ["whole"]),
    ],
)
def test_prefilter_omits_question_for_disjoint_answers(nli, pair, expected_inputs):
    nli.relate([pair])
    assert [
        "whole" if pair.question in premise else "bare" for premise, _ in nli.classifier.classified_pairs
    ] == expected_inputs


def test_prefilter_requires_approximation_flag(nli):
    nli.classifier.allows_approximation = False
    nli.relate([CandidatePair("Which tree grows here?", "elm", "oak")])
    assert nli.classifier.classified_pairs == [("Which tree grows here? Answer: elm", "Answer: oak")]


def test_long_question_is_truncated_in_middle(nli):
    words = [f"w{n}" for n in range(97)]
    assert nli.format_claim(" ".join(words), "oak").split() == [
        *words[:24],
        "...",
        *words[25:-1],
        "w96?",
        "Answer:",
        "oak",
    ]
    assert "..." not in nli.format_claim(" ".join(words[:96]), "oak")


def test_chunks_cover_passage_and_fit_window(nli):
    words = [f"w{n}" for n in range(300)]
    relations = nli.check_support(
        [(" ".join(words), claim) for claim in ("w0", "w150", "w299", "w300")] + [("bad " + " ".join(words), "w299")]
    )
    assert [relation.entails for relation in relations[:4]] == [True, True, True, False]
    assert isinstance(relations[4], RowError)
    assert (
        max(len(chunk.split()) + 1 for chunk, _ in nli.classifier.classified_pairs)
        <= StubClassifier.context_window - 16
    )
    assert {word for chunk, claim in nli.classifier.classified_pairs if claim == "w0" for word in chunk.split()} == set(
        words
    )


def test_embedding_cosine_threshold():
    class Encoder:
        def encode(self, texts, **_):
            return [
                np.array({"oak": [1, 0], "elm": [0.8, 0.6], "ash": [0.6, 0.8], "sky": [-1, 0]}.get(text, [1, 0]))
                for text in texts
            ]

    judge = EmbeddingJudge("any")
    judge._model = Encoder()
    relations = judge.relate([Pair("", "oak", other) for other in ("elm", "ash", "sky")] + [Pair("", "3", "4")])
    assert relations == [
        pytest.approx(expected) for expected in ((0.8, 0.2, True), (0.6, 0.4, False), (0, 1, False), DIFFERENT)
    ]


def test_function_judge_converts_probability():
    judge = FunctionJudge(lambda question, first, second: float(second.split()[-1]))
    relations = judge.relate(
        [Pair("", "a", f"b {probability}") for probability in (0.75, 0.5, 1.5)]
        + [Pair("", "", ""), Pair("", "a", "A.")]
    )
    assert relations[:2] + relations[3:] == [(0.75, 0.25, True), (0.5, 0.5, False), DIFFERENT, SAME]
    assert "from 0 to 1" in str(relations[2])


def test_choice_judge_requires_exact_match():
    assert MultipleChoiceJudge().relate([Pair("", "oak", "oak"), Pair("", "oak", "Oak"), Pair("", "", "")]) == [
        SAME,
        DIFFERENT,
        DIFFERENT,
    ]


class StubVerdictBackend(Backend):
    """Treats "oak" and "Quercus" as equivalent and "elm" as different, and gives no verdict on "ash"."""

    def get_verdict(self, prompt):
        text, statement = prompt.question.context, prompt.question.question
        return "Hm" if "ash" in statement else "No" if ("elm" in text) != ("elm" in statement) else "Yes"

    def generate(self, requests, temperature):
        return [Replies(Generation(f"{self.get_verdict(request.prompt)}."), []) for request in requests]

    def weigh(self, prompts, labels):
        return [[0.4 * (self.get_verdict(prompt) == label[0]) for label in labels] for prompt in prompts]


@pytest.mark.parametrize("has_logprobs", [True, False])
def test_llm_judge_clusters_and_checks_claims(has_logprobs):
    backend = StubVerdictBackend()
    backend.has_logprobs = has_logprobs
    row = {"question": "Which tree?", "samples": ["oak", "Quercus", "elm"]}
    rows = [row, row | {"answer": "oak", "context": "The tree is an elm."}, row | {"samples": ["oak", "ash"]}]
    same, denied, unclear = Estimator(backend=backend, cluster="llm").score(rows)
    assert (same.clusters, same.meta["meaning"]) == ([0, 0, 1], "llm:StubVerdictBackend")
    assert denied.confidence == 0
    assert "none of yes, no and unknown" in unclear.error


def test_llm_judge_requires_explicit_model():
    with pytest.raises(ConsensusError, match="--judge-model"):
        Estimator(cluster="llm", backend="transformers")
