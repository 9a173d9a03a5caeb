"""Answers with a context, from the row to the report. Words alone judge, except in the tests that use models."""

import csv
import json
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, make_mock_estimator, read_jsonl, write_jsonl

from consensus import Estimator, calibrate, monitor

PASSAGES = ["The museum is shut on Mondays.\n\nDogs are welcome.", "The tower is 96 metres tall. It was built in 1859."]
ROW = {"question": "How tall is the tower?", "context": PASSAGES, "answer": "The tower is 96 metres tall."}
HALLUCINATED_ROW = ROW | {"answer": "Sure! The tower is 96 metres tall [2]. Gustave Eiffel painted its copper roof."}


def score_rows(*rows, **options):
    return Estimator(**{"cluster": "exact", "answer_is": "model"} | options).score(rows)


@pytest.mark.parametrize("context", [PASSAGES, str(PASSAGES)])
def test_claims_have_spans_and_evidence(context):
    [record] = score_rows(HALLUCINATED_ROW | {"context": context})
    supported, unsupported = record.sentences
    assert [record.answer[claim["start"] : claim["end"]] for claim in record.sentences] == [
        supported["text"],
        unsupported["text"],
    ]
    evidence = supported["evidence"]
    assert PASSAGES[evidence["passage"]][evidence["start"] : evidence["end"]] == "The tower is 96 metres tall."
    assert (evidence["verdict"], unsupported["evidence"]["verdict"]) == ("supported", "not mentioned")
    assert supported["confidence"] > 0.9 > 0.2 > unsupported["confidence"] == record.confidence
    assert (record.samples, score_rows(record.to_dict())) == (None, [record])


def test_explicit_model_generates_samples():
    [record] = make_mock_estimator(answer_is="model").score(ROW | {"answer": "96 metres"})
    assert len(record.samples) == 10


def test_consistent_samples_do_not_override_context():
    assert score_rows(HALLUCINATED_ROW | {"samples": [HALLUCINATED_ROW["answer"]] * 3})[0].confidence < 0.2


def test_empty_and_unrelated_passages():
    unrelated = [f"Form {n} goes to the copper office, who file it within {n} days." for n in range(50)]
    empty, plain, padded = score_rows(
        ROW | {"context": []}, HALLUCINATED_ROW, HALLUCINATED_ROW | {"context": unrelated + PASSAGES}
    )
    assert (empty.confidence, padded.confidence) == (0, plain.confidence)
    assert padded.sentences[0]["evidence"]["passage"] == 51


def test_supported_padding_does_not_raise_confidence():
    short, padded = score_rows(
        HALLUCINATED_ROW, HALLUCINATED_ROW | {"answer": HALLUCINATED_ROW["answer"] + " It was built in 1859." * 5}
    )
    assert padded.confidence <= short.confidence


@pytest.mark.models
def test_tool_result_boolean_fields_are_checked(nli_judge):
    messages = [
        {"role": "user", "content": "What does the hotel offer?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": json.dumps({"hotel": {"free_parking": False, "indoor_pool": True, "gym": None}})},
    ]
    answers = [
        "The hotel has an indoor pool but no free parking.",
        "The hotel has free parking.",
        "The hotel has a gym.",
    ]
    records = score_rows(*({"messages": messages, "answer": answer} for answer in answers), cluster=nli_judge)
    assert [record.confidence > 0.5 for record in records] == [True, False, False]


def test_json_is_scored_per_field():
    samples = ['{"total": 12, "vendor": "Acme"}', '{"vendor": "acme", "total": 21}']
    [record] = score_rows({"question": "Extract it.", "answer": '{"vendor": "Acme", "total": 12}', "samples": samples})
    assert ([claim["confidence"] for claim in record.sentences], record.confidence, record.clusters) == (
        [1, 0.5],
        0.5,
        [0, 1],
    )


def test_unsupported_list_item_zeroes_confidence():
    [record] = score_rows(
        {"question": "Which formats?", "answer": "- PDF\n- CSV\n- Word", "samples": ["CSV and PDF", "- PDF\n- CSV"]}
    )
    assert ([claim["confidence"] for claim in record.sentences], record.confidence) == ([1, 1, 0], 0)


def test_short_answer_is_single_claim():
    [record] = score_rows({"question": "Where?", "samples": ["Oslo", "Oslo", "Bergen"]})
    assert record.sentences == [{"text": "Oslo", "start": 0, "end": 4, "confidence": record.confidence}]


def test_input_sentences_define_claims():
    valid, invalid = score_rows(ROW | {"sentences": ["The tower", "is 96 metres tall."]}, ROW | {"sentences": ["Dogs"]})
    assert [(claim["start"], claim["end"]) for claim in valid.sentences] == [(0, 9), (10, 28)]
    assert "not in the answer" in invalid.error


def test_outputs_flag_unsupported_claim(run_cli):
    passages = [word for passage in PASSAGES for word in ("--context", passage)]
    output_lines = run_cli(
        "ask --cluster exact", [ROW["question"], "--answer", HALLUCINATED_ROW["answer"], *passages]
    ).out.splitlines()
    assert [line[8:] for line in output_lines if line.startswith("!")] == ["Gustave Eiffel painted its copper roof."]
    assert '        supported by passage 2: "The tower is 96 metres tall."' in output_lines

    rows = [
        (ROW if n % 2 else HALLUCINATED_ROW) | {"question": f"How tall is tower {n}?", "correct": n % 2}
        for n in range(20)
    ]
    write_jsonl("in.jsonl", rows)
    run_cli("score in.jsonl -o out.csv --cluster exact")
    run_cli("calibrate out.csv -o policy.json --coverage 0.5")
    run_cli("score out.csv -o decided.parquet --policy policy.json --review queue.csv --audit 0")
    with Path("queue.csv").open(encoding="utf-8-sig") as file:
        assert {(row["doubtful_claim"][:7], row["evidence"][:13]) for row in csv.DictReader(file)} == {
            ("Gustave", "not mentioned")
        }
    run_cli("evaluate decided.parquet --report report.html")
    page = Path("report.html").read_text()
    assert "<mark>Gustave Eiffel painted its copper roof.</mark>" in page
    assert "50% of these answers are wrong. Show only those with confidence of at least" in page


@pytest.mark.models
def test_rag_example_with_nli_model(nli_judge):
    records = Estimator(cluster=nli_judge).score(read_jsonl(REPOSITORY_ROOT / "examples" / "rag.jsonl"))
    assert sum((record.confidence > 0.5) == record.correct for record in records if not record.refused) >= 22
    assert records[1].sentences[0]["evidence"]["verdict"] == "contradicted"


@pytest.mark.models
def test_irrelevant_passages_change_no_detector_verdict(nli_judge):
    unrelated = [f"Form {n} goes to the copper office, who file it within {n} days." for n in range(50)]
    plain, padded = (
        Estimator(cluster=nli_judge).check(HALLUCINATED_ROW["answer"], context, ROW["question"])
        for context in (PASSAGES, PASSAGES + unrelated)
    )
    for record in (plain, padded):
        assert [bool(claim["spans"]) for claim in record.sentences] == [False, True]


@pytest.mark.models
def test_chat_replies_cluster_by_main_claim(nli_judge):
    samples = [
        "It is Lima, on the Pacific coast.",
        "Good question! Lima is the capital. Pizarro founded it.",
        "It is Cusco. " + "It is high. " * 200,
    ]
    [record] = Estimator(cluster=nli_judge).score(
        {"question": "What is the capital of Peru?", "answer": "Lima", "samples": samples}
    )
    assert record.clusters == [0, 0, 1]


@pytest.mark.models
def test_policy_abstains_on_uncalibrated_language():
    english = [{"question": f"What is item {n}?", "samples": ["Oslo"] * 3, "correct": n % 2} for n in range(12)]
    chinese = {
        "question": "秘鲁的首都是哪里？",
        "samples": ["秘鲁的首都是利马。", "利马是秘鲁的首都。", "首都是利马。"],
    }
    estimator = Estimator()
    policy = calibrate(estimator.score(english), method="support", threshold=0.1)
    english_record, foreign = estimator.varied(policy=policy).score([english[0], chinese])
    assert (foreign.meta["language"], "mDeBERTa" in foreign.meta["meaning"]) == ("not English", True)
    assert foreign.confidence_by["support"] > 0.7
    assert (english_record.decision, foreign.decision) == ("answer", "abstain")
    assert monitor([english_record, foreign], policy).slices[0].coverage == 0.5


@pytest.mark.models
def test_mentioned_entity_is_not_main_claim():
    samples = ["It is Lima, north of Cusco.", "The capital is Lima, far from Cusco.", "Lima is, and Cusco was."]
    [record] = Estimator().score([{"question": "What is the capital of Peru?", "answer": "Cusco", "samples": samples}])
    assert record.confidence_by["agreement"] == 0
    assert record.confidence < 0.3


@pytest.mark.models
def test_contradicting_sentence_is_cited():
    context = "Guests park in the east garage for $9 a night. The east garage does not take caravans."
    answer = "Guests can park caravans in the east garage for $9 a night."
    row = {"question": "Where do I park?", "context": context, "answer": answer, "correct": False}
    [record] = Estimator().score([row])
    assert record.sentences[0]["evidence"]["text"] == "The east garage does not take caravans."
