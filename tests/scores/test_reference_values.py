"""Compare every score with an independently computed value, using an asymmetric judge."""

import math

import numpy as np
import pytest
from scipy.linalg import eigh, expm
from scipy.stats import entropy

from consensus import Backend, Estimator, Generation, Judge, Relation, Replies
from consensus.scores.registry import get_builtin_methods

# (entailment, contradiction) for each (premise, hypothesis). The remainder is neutral.
RELATION_TABLE = {
    ("red oak", "oak"): (0.9, 0.0),
    ("oak", "red oak"): (0.2, 0.1),
    ("red oak", "elm"): (0.1, 0.8),
    ("elm", "red oak"): (0.0, 0.6),
    ("oak", "elm"): (0.05, 0.25),
    ("elm", "oak"): (0.1, 0.5),
    ("A red oak stands here.", "Which tree? Answer: red oak"): (0.85, 0.05),
    ("Owls fly by.", "Owls nest there."): (0.3, 0.1),
    ("Owls nest in a tree.", "Owls nest there."): (0.6, 0.2),
    ("It is an oak.", "oak"): (0.9, 0.0),
}
ROW = {
    "question": "Which tree?",
    "answer": "red oak",
    "samples": ["red oak", "oak", "elm", "oak"],
    "answer_logprobs": [math.log(0.8), math.log(0.5), math.log(0.9)],
    "sample_logprobs": [[math.log(0.4)] * 2, [math.log(0.2)], [math.log(0.1)], [math.log(0.2)]],
}
LONG_ROW = {
    "question": "Tell me.",
    "answer": "It is tall. Owls nest there.",
    "samples": ["It is tall.", "Owls fly by."],
}


class LookupJudge(Judge):
    tells_entailment = True

    def relate(self, pairs):
        probabilities = [(1.0, 0.0) if first == second else RELATION_TABLE[first, second] for _, first, second in pairs]
        return [Relation(entailment, contradiction, entailment > 0.5) for entailment, contradiction in probabilities]


class StubBackend(Backend):
    has_logprobs = True

    def generate(self, requests, temperature):
        replies = {"verbalized": "0.35", "cautious": "Oak"}
        return [Replies(Generation(replies[request.prompt.task]), []) for request in requests]

    def weigh(self, prompts, labels):
        return [[0.3, 0.1] if prompt.task == "p_true" else [0.1, 0.3, 0.1] for prompt in prompts]


def compute_kernel_entropy():
    # Entailment weighs 1, neutral 1/2 and contradiction 0, and the two directions add up.
    weights = np.array([[2, 1.5, 0, 1.5], [1.5, 2, 0.5, 2], [0, 0.5, 2, 0.5], [1.5, 2, 0.5, 2]])
    heat = expm(-0.3 * (np.diag(weights.sum(axis=1)) - weights))
    return entropy(np.linalg.eigvalsh(heat / np.sqrt(np.outer(np.diag(heat), np.diag(heat)))))


def compute_spectral_scores():
    """Use the graph's random walk matrix, whose eigenvalues are 1 minus the Laplacian's."""
    weights = np.array([[1, 0.55, 0.05, 0.55], [0.55, 1, 0.075, 1], [0.05, 0.075, 1, 0.075], [0.55, 1, 0.075, 1]])
    values, vectors = eigh(weights, np.diag(weights.sum(axis=1)))
    embeddings = (vectors * np.sqrt(weights.sum(axis=1))[:, None])[:, values > 0.1]
    return {
        "eigenvalue_sum": 1 / values.clip(min=0).sum(),
        "eccentricity": math.exp(-math.sqrt(4 * embeddings.var(0).sum())),
    }


MEAN_ENTAILMENT = (1 + 0.9 + 0.1 + 0.9) / 4
# The answer has all the words of three samples. Two "oak" share 2/3 with "red oak", in both orders.
SUPPORT = MEAN_ENTAILMENT ** (1 / 3) * ((3 / 4 + (1 + 4 + 1 + 4 * 2 / 3) / 16) / 2) ** (2 / 3)
ADJUSTED_PROBABILITIES = np.array([1, 2, 1]) / 4 * (1 - 2 / 4)
EXPECTED_SHORT_SCORES = {
    **compute_spectral_scores(),
    "support": SUPPORT,
    "weighted_support": SUPPORT**0.75 * 0.36 ** (0.25 / 3),
    "agreement": 1 / 4,
    "string_agreement": 1 / 4,
    "discrete_entropy": math.exp(-entropy([1, 2, 1])),
    "semantic_entropy": math.exp(-entropy([0.4, 0.4, 0.1])),
    "chao_shen_entropy": math.exp(
        (ADJUSTED_PROBABILITIES * np.log(ADJUSTED_PROBABILITIES) / (1 - (1 - ADJUSTED_PROBABILITIES) ** 4)).sum()
    ),
    "kernel_entropy": math.exp(-compute_kernel_entropy()),
    "non_contradiction": 1 - (0.8 + 0.1 + 0.6 + 0.1) / 8,
    "degree": (6 + 2 * (0.9 + 0.2) + 0.1 + 2 * (0.05 + 0.1)) / 16,
    "semantic_density": (0.4 * 1 + 0.2 * (0.95 + 0.55) / 2 + 0.1 * (0.15 + 0.2) / 2) / 0.7,
    "cocoa": 0.36 ** (1 - MEAN_ENTAILMENT),
    "sequence_probability": 0.36,
    "normalised_probability": 0.36 ** (1 / 3),
    "min_token_probability": 0.5,
    "first_token_probability": 0.8,
    "entity_token_probability": 0.8,
    "naive_entropy": (0.4 * 0.2 * 0.1 * 0.2) ** 0.25,
    "p_true": 0.75,
    "verbalized": 0.35,
    "would_answer": 1,
}


def score_row(row, **options):
    return Estimator(backend=StubBackend, cluster=LookupJudge, methods="all", **options).score(row)[0]


def test_short_answer_scores():
    record = score_row(ROW)
    assert record.confidence_by == pytest.approx(EXPECTED_SHORT_SCORES)
    assert (record.entailment, record.confidence) == ([1, 0.9, 0.1, 0.9], record.confidence_by["weighted_support"])


def test_choice_probability():
    record = Estimator(backend=StubBackend).score({"question": "Which?", "choices": ["oak", "elm", "ash"]})[0]
    assert (record.answer, record.confidence_by["choice_probability"]) == ("elm", pytest.approx(0.6))


def compute_claim_probability(support):
    return support**2 / (support**2 + 0.09 * (1 - support))


# One of two samples contains the first claim. The second has support sqrt(entailment ratio * word overlap).
TALL_PROBABILITY, OWLS_PROBABILITY = (
    compute_claim_probability(1 / 2),
    compute_claim_probability(math.sqrt(0.75 / 2) / 2),
)


def test_long_answer_scores():
    [record] = Estimator(cluster=LookupJudge, kind="long").score(LONG_ROW)
    assert [part["confidence"] for part in record.sentences] == pytest.approx([TALL_PROBABILITY, OWLS_PROBABILITY])
    assert record.confidence_by == pytest.approx(
        {
            "support": OWLS_PROBABILITY,
            "sentence_support": (TALL_PROBABILITY + OWLS_PROBABILITY) / 2,
            "weakest_sentence": OWLS_PROBABILITY,
        }
    )


def test_secondary_claim_has_smaller_penalty():
    row = {
        "question": "Which tree is it?",
        "answer": "It is an oak. Owls nest there.",
        "samples": ["It is an oak.", "It is an oak. Owls fly by."],
    }
    [record] = Estimator(cluster=LookupJudge).score(row)
    secondary_probability = OWLS_PROBABILITY + (1 - OWLS_PROBABILITY) * 0.45 * (1 - 0.5 * 0.1 / 2)
    assert [part["confidence"] for part in record.sentences] == pytest.approx([1, secondary_probability])
    assert (record.confidence, record.confidence_by["agreement"]) == (pytest.approx(secondary_probability), 1)


def test_long_answer_scores_with_context():
    [record] = Estimator(cluster=LookupJudge, kind="long").score(LONG_ROW | {"context": "Owls nest in a tree."})
    tall, owls = 0, 1 - 0.2  # No word of the first claim is in the context, and every word of the second is.
    assert [part["by_context"] for part in record.sentences] == pytest.approx([tall, owls])
    # With a context, sample support has a lower weight.
    by_samples = [
        math.sqrt(TALL_PROBABILITY + (1 - TALL_PROBABILITY) * 0.45),
        math.sqrt(OWLS_PROBABILITY + (1 - OWLS_PROBABILITY) * 0.45 * (1 - 0.5 * 0.1 / 2)),
    ]
    assert record.confidence_by["context_support"] == tall
    assert [part["confidence"] for part in record.sentences] == pytest.approx([0, owls * by_samples[1]])


def test_short_answer_scores_with_context():
    record = score_row(ROW | {"context": "A red oak stands here."})
    assert record.confidence_by["context_support"] == pytest.approx(0.85)
    assert record.confidence_by["support"] == record.sentences[0]["confidence"] == pytest.approx(SUPPORT * 0.85)


def test_empty_sample_has_mean_likelihood():
    row = {"question": "Which?", "samples": ["oak", "elm", ""], "sample_logprobs": [[-900.0], [-900 + math.log(3)], []]}
    assert Estimator(cluster="exact").score(row)[0].entropy["semantic"] == pytest.approx(entropy([1, 3, 2]))


def test_chao_shen_with_all_singletons():
    [record] = Estimator(cluster="exact", methods="chao_shen_entropy").score(
        {"question": "Which?", "samples": ["a", "b"]}
    )
    assert record.confidence_by["chao_shen_entropy"] == pytest.approx(math.exp(-2 * 0.25 * math.log(4) / (1 - 0.75**2)))


def test_reference_values_cover_all_methods():
    others = {"token_entropy", "joint_support", "second_support"}
    others |= {
        "entity_token_probability",
        "choice_probability",
        "context_support",
        "sentence_support",
        "weakest_sentence",
    }
    assert {*EXPECTED_SHORT_SCORES, *others} == {
        name for name, method in get_builtin_methods().items() if not method.on_request
    }
