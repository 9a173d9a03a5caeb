import math
import runpy

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, StubEntailmentJudge, make_mock_estimator
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.stats import entropy as scipy_entropy

from consensus import Estimator
from consensus.scores import entropy

ROW = {
    "question": "Which tree?",
    "answer": "red oak",
    "samples": ["red oak", "Red oak.", "elm", "red oak"],
    "answer_logprobs": [math.log(0.5), math.log(0.8)],
    "sample_logprobs": [[math.log(0.4)] * 2, [math.log(0.2)], [math.log(0.1)], [math.log(0.4)] * 2],
}


def score_row(row):
    """Compute every method, with exact matching instead of NLI so that expected values have a closed form."""
    estimator = Estimator(methods="all", cluster=StubEntailmentJudge())
    return estimator.score(row)[0]


def test_reference_values_with_exact_match():
    support = 0.75 ** (1 / 3) * ((0.75 + 0.625) / 2) ** (2 / 3)
    same = np.equal.outer([0, 0, 1, 0], [0, 0, 1, 0]) * 2.0
    heat = expm(-0.3 * (np.diag(same.sum(axis=1)) - same))
    heat /= np.sqrt(np.outer(np.diag(heat), np.diag(heat)))
    covered = np.array([0.75, 0.25]) * 0.75
    assert score_row(ROW).confidence_by == pytest.approx(
        {
            "support": support,
            "weighted_support": support**0.75 * 0.4**0.125,
            "agreement": 0.75,
            "string_agreement": 0.75,
            "discrete_entropy": math.exp(-scipy_entropy([3, 1])),
            "semantic_entropy": math.exp(-scipy_entropy([1.0, 0.1])),
            "chao_shen_entropy": math.exp((covered * np.log(covered) / (1 - (1 - covered) ** 4)).sum()),
            "kernel_entropy": math.exp(-scipy_entropy(np.linalg.eigvalsh(heat))),
            "non_contradiction": 0.75,
            "degree": 10 / 16,
            "eigenvalue_sum": 1 / 2,
            "eccentricity": math.exp(-1),
            "semantic_density": 0.6 / 0.7,
            "cocoa": 0.4**0.25,
            "sequence_probability": 0.4,
            "normalised_probability": 0.4**0.5,
            "min_token_probability": 0.5,
            "first_token_probability": 0.5,
            "entity_token_probability": 0.5,
            "naive_entropy": (0.4 * 0.2 * 0.1 * 0.4) ** 0.25,
        }
    )


def test_entropy_boundary_values():
    assert (
        entropy.compute_semantic_entropy([0] * 10, [[-0.1]] * 10)
        == entropy.compute_discrete_entropy([0] * 10)
        == entropy.compute_chao_shen_entropy([0] * 10)
        == 0
    )
    assert entropy.compute_discrete_entropy([0, 1] * 5) == pytest.approx(math.log(2))
    assert entropy.compute_semantic_entropy([0, 1], [[-900.0], [-900.0]]) == pytest.approx(math.log(2))


logprobs = st.lists(st.floats(-50, 0), max_size=3)


@given(
    st.lists(st.tuples(st.sampled_from(["oak", "an elm", "", "3", "?"]), logprobs), min_size=2, max_size=6),
    st.text(max_size=4),
    logprobs,
)
def test_scores_are_in_unit_interval(samples, answer, answer_logprobs):
    texts, sample_logprobs = map(list, zip(*samples, strict=True))
    record = score_row(
        ROW
        | {"answer": answer, "answer_logprobs": answer_logprobs, "samples": texts, "sample_logprobs": sample_logprobs}
    )
    assert all(value is None or 0 <= value <= 1 for value in record.confidence_by.values())
    assert all(0 <= value <= math.log(len(texts)) + 1e-9 for value in record.entropy.values())
    assert record.confidence == record.confidence_by[record.meta["confidence_from"]]


def test_unanimous_refusal_has_zero_confidence():
    record = score_row({"question": "Who?", "answer": "I don't know", "samples": ["I do not know."] * 5})
    assert record.refused
    assert {record.confidence, *record.confidence_by.values()} == {0}


def test_all_selects_every_method_family():
    [record] = make_mock_estimator(methods="all").score("Who?")
    assert {"p_true", "verbalized", "would_answer", "sequence_probability", "agreement"} <= record.confidence_by.keys()


def test_docs_table_matches_docstrings():
    script = runpy.run_path(REPOSITORY_ROOT / "scripts" / "generate_method_table.py")
    assert script["render_table"]() in script["PAGE_PATH"].read_text(), "run scripts/generate_method_table.py"


@pytest.mark.parametrize("sample_logprobs", [[[-9999.0], [-0.1], [-2.0]], [[-9999.0], None, [-2.0]], [[-9999.0]] * 3])
def test_placeholder_logprobs_give_null_token_scores(sample_logprobs):
    row = {"question": "Which?", "samples": ["Po", "Po", "Nile"], "sample_logprobs": sample_logprobs}
    for methods in (None, "all"):
        [record] = Estimator(cluster="exact", methods=methods).score(row)
        assert (record.error, record.answer, record.confidence_by.get("sequence_probability")) == (None, "Po", None)
        without_logprobs = Estimator(cluster="exact", methods=methods).score(row | {"sample_logprobs": None})[0]
        assert record.confidence == without_logprobs.confidence > 0.5
