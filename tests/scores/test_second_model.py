import pytest
from fake_server import FakeServer
from helpers import MOCK_OPTIONS, StubEntailmentJudge, assert_cli_error, make_mock_estimator, read_jsonl

from consensus import ConsensusError, Estimator, calibrate, evaluate

ROW = {"question": "Who wrote Emma?", "answer": "Dickens", "samples": ["Dickens"] * 3}


def score_row(row, **options):
    [record] = Estimator(**{"cluster": "exact"} | options).score(row)
    assert record.error is None
    return record


def test_models_have_equal_weight():
    agrees, split, disagrees = (
        score_row(ROW | {"second_samples": samples}) for samples in (["Dickens"] * 2, ["Dickens", "Austen"], ["Austen"])
    )
    assert [record.confidence for record in (agrees, split, disagrees)] == pytest.approx([1, 0.75, 0.5])
    assert (disagrees.meta["confidence_from"], disagrees.confidence_by["support"]) == ("joint_support", 1)


def test_second_samples_need_no_model():
    record = score_row({"question": "Who?", "answer": "Dickens", "second_samples": ["Dickens", "Austen"]})
    assert (record.samples, record.confidence) == (None, pytest.approx(0.5))


def test_second_model_scores_each_claim():
    answer = "Jane Austen wrote Emma. She was born in Portugal."
    row = {"question": "Who wrote Emma?", "answer": answer, "samples": [answer] * 2}
    record = score_row(row | {"second_samples": ["Jane Austen wrote Emma."] * 2}, cluster=StubEntailmentJudge())
    main, secondary = record.sentences
    assert (main["by_second"], secondary["by_samples"]) == (1, 1)
    assert secondary["by_second"] < 0.5
    assert record.confidence == pytest.approx(secondary["confidence"])
    assert record.confidence < record.confidence_by["support"]


def test_changing_second_model_regenerates_samples(questions_factory):
    rows = read_jsonl(questions_factory(300))
    both = make_mock_estimator(second_model="b").score(rows)
    assert (len(both[0].samples), len(both[0].second_samples), both[0].meta["second"]["model"]) == (5, 5, "b")
    metrics = evaluate(both, resamples=0).methods
    assert metrics["joint_support"]["auroc"] > metrics["weighted_support"]["auroc"]
    assert [r.confidence for r in Estimator(cluster="exact").score(both)] == [r.confidence for r in both]
    other = make_mock_estimator(second_model="c", second_k=2).score(both)
    assert (other[0].samples, len(other[0].second_samples)) == (both[0].samples, 2)
    assert [r.confidence for r in other] == [
        r.confidence for r in make_mock_estimator(second_model="c", second_k=2).score(rows)
    ]
    with pytest.raises(ConsensusError, match="the second model is 'c'"):
        make_mock_estimator(second_model="c", policy=calibrate(both, coverage=0.5)).score(rows)


def test_edited_second_samples_are_rescored():
    stored = score_row(ROW).to_dict()
    added = score_row(stored | {"second_samples": ["Austen"]})
    assert added.confidence < 1
    assert score_row(added.to_dict() | {"second_samples": ["Dickens"]}).confidence == 1


def test_second_samples_with_choices():
    row = {
        "question": "Which?",
        "choices": ["oak", "elm"],
        "answer": "oak",
        "choice_probs": [0.9, 0.1],
        "samples": "A|A",
    }
    agrees, disagrees = (score_row(row | {"second_samples": [letter] * 2}) for letter in "AB")
    assert agrees.confidence >= 0.9 > disagrees.confidence


def test_api_keys_are_scoped_per_server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-first")
    monkeypatch.setenv("SECOND_API_KEY", "the-second")
    with FakeServer(key="the-first") as first, FakeServer(key="the-second") as second:
        options = {"model": "a", "base_url": first.url, "second_model": "b", "engine": {"api_key": "private"}}
        record = score_row("Where?", second_base_url=second.url, **options)
        assert score_row("Where?", second_base_url=first.url, **options).second_samples == record.second_samples
    assert [(body["model"], body.get("n"), body.get("api_key")) for body in second.bodies[1:]] == [("b", 5, None)]
    assert (record.meta["prompt_tokens"], record.meta["second"]["prompt_tokens"]) == (40, 20)


def test_ask_prints_disagreement(run_cli):
    assert (
        "Second opinion, from 5 samples: it disagrees"
        in run_cli("ask", ["Who wrote Emma?"], MOCK_OPTIONS, "--second-model other").out
    )
    assert_cli_error(run_cli("ask Who? --second-base-url http://127.0.0.1:9/v1"), "--second-model")
