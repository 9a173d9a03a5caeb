import pytest

from consensus.core.relations import Relation
from consensus.semantics.batching import run_batched
from consensus.semantics.claims.consistency import compute_sample_support
from consensus.semantics.judge import Judge
from consensus.text.extraction.claims import extract_claims

TOWNS = ["Oslo", "Bergen", "Lund", "Turku", "Odense", "Umea", "Aarhus", "Tromso", "Malmo", "Vaasa"]


class YearJudge(Judge):
    tells_entailment = True

    def __init__(self):
        self.premises = []

    def check_support(self, claims):
        self.premises += [premise for premise, _ in claims]
        return [Relation(0.98, 0.01, True) if "1952" in text else Relation(0.01, 0.98, False) for text, _ in claims]


def score_birth_years(years):
    judge = YearJudge()
    samples = [f"The painter was born in {year} in {town}." for year, town in zip(years, TOWNS, strict=False)]
    coroutine = compute_sample_support(
        "Tell me about her.", extract_claims("The painter was born in 1952."), samples, judge, False
    )
    [[probability]] = run_batched(judge.check_support, [coroutine])
    return probability, len(judge.premises)


@pytest.mark.parametrize(("year", "expected"), [(1952, 1), (1960, 0)])
def test_consistent_samples_are_subsampled(year, expected):
    assert score_birth_years([year] * 10) == (pytest.approx(expected, abs=0.08), 4)


@pytest.mark.parametrize("agreeing", [1, 2, 3, 5])
def test_disagreement_classifies_all_samples(agreeing):
    support = (agreeing * 0.99 + (10 - agreeing) * 0.083) / 10
    expected = support**2 / (support**2 + 0.09 * (1 - support))
    assert score_birth_years([1960] * (10 - agreeing) + [1952] * agreeing) == (pytest.approx(expected, abs=0.01), 10)


def test_small_sample_set_is_fully_classified():
    assert score_birth_years([1952] * 3)[1] == 3
