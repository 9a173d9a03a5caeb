import math

import numpy as np
import pytest

from consensus import Evidence
from consensus.core.records import ModelInternals, ReplyInternals
from consensus.scores.hidden_states import eigenscore, rauq, sar, token_entropy


def build_evidence(similarities=None, **internals):
    return Evidence(
        question="Q",
        answer="",
        samples=[],
        unique_texts=[],
        main_claim="",
        text_indices=[],
        answer_text_index=None,
        internals=ModelInternals(**internals),
        compute_similarities=similarities,
    )


def build_internals(tokens=(), probabilities=(), entropies=(), last=(0, 0)):
    return ReplyInternals(
        tokens, np.log(probabilities).tolist(), entropies, np.array([[[9, 1]], [[1, 9]], [last]], float)
    )


def test_token_entropy():
    assert token_entropy(build_evidence(answer=build_internals(entropies=[0.5, 1.5]))) == pytest.approx(math.exp(-1))


def test_eigenscore():
    # The centered states are (1, -1) and (-2, 2). Their Gram matrix has the eigenvalues 0 and 10.
    volume = math.sqrt(0.001 * 10.001)
    assert eigenscore(
        build_evidence(samples=[build_internals(last=(3, 1)), build_internals(last=(0, 4))])
    ) == pytest.approx(1 / (1 + volume))


def test_sar():
    table = {("Q a b", "Q b"): 0.25, ("Q a b", "Q a"): 0.75, ("a b", "c"): 0.01, ("c", "a b"): 0.002}
    samples = [build_internals(["a", " b"], [0.5, 0.1]), build_internals(["c"], [0.2])]
    actual = sar(
        build_evidence(
            lambda pairs: [table.get(tuple(" ".join(t.split()) for t in p), 1) for p in pairs], samples=samples
        )
    )
    first = 0.5**0.75 * 0.1**0.25
    mean = math.sqrt((first + 0.01 * 0.2 / 0.001) * (0.2 + 0.002 * first / 0.001))
    assert actual == pytest.approx(mean / (1 + mean))


def test_rauq_selects_max_head_and_min_layer():
    attention = np.array([[[0.0], [0.0]], [[0.9], [0.1]], [[0.2], [0.5]]])
    actual = rauq(build_evidence(answer=build_internals("ab", [0.8, 0.6]), attention=attention))
    assert actual == pytest.approx(math.sqrt(0.8 * (0.2 * 0.6 + 0.8 * 0.5 * 0.8)))
