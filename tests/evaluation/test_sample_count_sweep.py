import random

import numpy as np
import pytest
from helpers import StubEntailmentJudge, make_mock_estimator, read_jsonl

from consensus import ConsensusError, Relation, evaluate
from consensus.data.score_loader import ScoreLoader
from consensus.evaluation import comparison
from consensus.evaluation.prefix_scores import VECTORIZED_METHODS
from consensus.evaluation.sample_count_sweep import sweep_sample_counts
from consensus.scores.subsampling import compute_running_scores
from consensus.stats.coarse_bootstrap import precompute_resample_weights
from consensus.stats.metrics import LabeledScores, MetricConfig

METHODS = "support,weighted_support,agreement,semantic_entropy,kernel_entropy,sequence_probability"


def test_sweep_matches_run_with_same_k(questions_factory):
    rows = read_jsonl(questions_factory(120))
    ten, three = (make_mock_estimator(k=k, methods=METHODS, cluster=StubEntailmentJudge()).score(rows) for k in (10, 3))
    result, alone = evaluate(ten, by_k=True, resamples=0), evaluate(three, resamples=0)
    for name in ("support", "weighted_support", "agreement", "semantic_entropy"):
        by_k = result.methods[name].by_k
        assert list(by_k) == [2, 3, 4, 5, 7, 10]
        assert by_k[3]["auroc"] == pytest.approx(alone.methods[name]["auroc"])
        assert by_k[10]["auroc"] == result.methods[name]["auroc"] != by_k[3]["auroc"]
    assert not result.methods["kernel_entropy"].by_k
    assert not result.methods["sequence_probability"].by_k
    assert "AUROC with k samples" in repr(result)
    assert result.to_dict()["methods"]["support"]["by_k"]["3"]["auroc"] == result.methods["support"].by_k[3]["auroc"]


def test_irreproducible_score_is_excluded_and_counted(questions_factory):
    rows = [record.to_dict() for record in make_mock_estimator().score(read_jsonl(questions_factory(60)))]
    answered = next(row for row in rows if not row["refused"])
    answered["confidence_by"]["agreement"] = 0.123
    result = evaluate(rows, by_k=True, resamples=0)
    assert result.methods["agreement"].by_k[2]["n"] == result.methods["agreement"]["n"] - 1
    assert any(note.startswith("By k, agreement leaves out 1 row with") for note in result.notes)


def test_sweep_rejects_plain_table():
    with pytest.raises(ConsensusError, match="requires records with samples"):
        evaluate(confidence=[0.1, 0.9], correct=[0, 1], by_k=True)


class PartialEntailmentJudge(StubEntailmentJudge):
    def relate(self, pairs):
        return [Relation(0.9 if pair.second in pair.first else 0.1, 0.05, pair.second in pair.first) for pair in pairs]


def test_sweep_matches_score_definitions():
    generator = random.Random(0)
    texts = ["Jane Austen", "jane austen", "Austen", "Jane Eyre", "Emma Austen", "Emma Shelley", "12", "twelve", ""]
    rows = []
    for index in range(60):
        samples = generator.choices(texts[: generator.randint(1, len(texts))], k=8 if index % 5 else 9)
        rows.append(
            {
                "question": f"Who wrote Emma {index}?",
                "answer": generator.choice(texts[:-1]),
                "answer_logprobs": [-generator.random()],
                "samples": samples,
                "sample_logprobs": [[-generator.random() for _ in sample.split()] for sample in samples],
            }
        )
    methods = [*VECTORIZED_METHODS, "string_agreement"]
    records = make_mock_estimator(methods=methods, cluster=PartialEntailmentJudge()).score(rows)
    sweep = sweep_sample_counts(ScoreLoader().load_table(records))
    for method in methods:
        assert list(sweep[method]) == [2, 3, 4, 5, 7, 8]
        expected = [compute_running_scores(record, method, range(8), list(sweep[method])) for record in records]
        np.testing.assert_allclose(np.transpose(list(sweep[method].values())), expected, atol=1e-11, err_msg=method)


@pytest.mark.parametrize(("row_count", "tolerance"), [(500, 1e-9), (6000, 0.03)])
def test_coarse_intervals_match_exact_bootstrap(row_count, tolerance):
    generator, options = np.random.default_rng(0), MetricConfig(resamples=100)
    scores = generator.beta(0.6, 0.2, row_count)
    quality = scores + generator.normal(0, 0.5, row_count)
    series = LabeledScores(scores, quality > 0.5, np.arange(row_count) // 2, row_count // 2, np.arange(20))
    weights = precompute_resample_weights(series.cluster_count, options.resamples, options.seed)
    actual = comparison._compute_with_coarse_intervals(series, quality, options, weights)
    for name, expected in comparison._compute_metric_set(series, quality, options).estimates.items():
        low, high = expected.interval()
        assert actual.estimates[name].value == expected.value
        assert actual.estimates[name].interval() == pytest.approx((low, high), abs=tolerance * (high - low)), name
