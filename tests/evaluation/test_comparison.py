import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, make_mock_estimator, read_jsonl, write_jsonl
from scipy.special import softmax
from sklearn import metrics

from consensus import evaluate

GENERATOR = np.random.default_rng(0)
INFORMATIVE_SCORES, NOISE = GENERATOR.random((2, 600))
CORRECT = GENERATOR.random(600) < INFORMATIVE_SCORES


def make_rows(scores=INFORMATIVE_SCORES, **columns):
    return [
        {"id": n, "confidence": scores[n], "correct": CORRECT[n]} | {k: v[n] for k, v in columns.items()}
        for n in range(600)
    ]


def test_conclusion_reports_best_method_and_significance():
    twin = np.clip(INFORMATIVE_SCORES + np.random.default_rng(1).normal(0, 0.02, 600), 0, 1)
    clear = evaluate(confidence={"good": INFORMATIVE_SCORES, "noise": NOISE}, correct=CORRECT)
    assert (clear.best, clear.differences["noise"].is_clear) == ("good", True)
    assert "clearly ahead" in repr(clear)
    close = evaluate(confidence={"good": INFORMATIVE_SCORES, "twin": twin}, correct=CORRECT)
    low, high = close.difference("good", "twin").estimates["auroc"].interval()
    assert low < 0 < high < 0.01
    assert "cannot tell" in close.to_dict()["verdict"]


def test_differences_use_shared_rows():
    partial = np.where(np.arange(600) < 200, np.nan, NOISE)
    evaluation = evaluate(confidence={"good": INFORMATIVE_SCORES, "partial": partial}, correct=CORRECT)
    assert (evaluation.methods["partial"]["n"], evaluation.methods["partial"].missing) == (400, 200)
    expected = metrics.roc_auc_score(CORRECT[200:], NOISE[200:]) - metrics.roc_auc_score(
        CORRECT[200:], INFORMATIVE_SCORES[200:]
    )
    assert evaluation.differences["partial"].estimates["auroc"].value == pytest.approx(expected)
    assert "missing for 200 of 600" in evaluation.notes[0]


def test_single_class_adds_note_and_keeps_other_metrics():
    evaluation = evaluate(confidence=[0.9, 0.6], correct=["yes", "TRUE"])
    assert (evaluation.methods["confidence"]["auroc"], evaluation.methods["confidence"]["ece"]) == (
        None,
        pytest.approx(0.25),
    )
    assert "one class" in repr(evaluation)


def test_files_are_paired_by_id():
    evaluation = evaluate({"a": make_rows(), "b": make_rows()[::-1]})
    difference = evaluation.difference("a: confidence", "b: confidence")
    assert difference.estimates["auroc"].interval() == pytest.approx((0, 0))


def test_bootstrap_clusters_by_question():
    def compute_interval_width(rows):
        low, high = evaluate(rows).methods["confidence"].raw.estimates["auroc"].interval()
        return high - low

    rows = [
        row | {"question": f"Q{row['id']}", "id": f"{row['id']}-{copy}"} for row in make_rows() for copy in range(4)
    ]
    assert compute_interval_width(rows) == pytest.approx(compute_interval_width(make_rows()), rel=0.15)


def test_calibrated_metrics_are_out_of_fold():
    squashed = evaluate(confidence=INFORMATIVE_SCORES / 10, correct=CORRECT).to_dict()["methods"]["confidence"]
    assert squashed["ece"] > 0.4 > 0.1 > squashed["calibrated"]["ece"]
    noise = evaluate(confidence=NOISE, correct=CORRECT).to_dict()["methods"]["confidence"]
    assert noise["calibrated"]["brier"] >= CORRECT.var() - 0.002


def test_refusals_reduce_coverage_and_not_auroc():
    answers = ["oak", "elm", "I don't know", ""]
    rows = [
        {"question": f"Q{n}", "answer": answer, "samples": ["oak", "elm"], "answers": ["oak"]}
        for n, answer in enumerate(answers)
    ]
    evaluation = evaluate(make_mock_estimator().score(rows), risk=0.5)
    assert (evaluation.n, evaluation.refused, evaluation.accuracy) == (4, 2, 0.25)
    agreement = evaluation.methods["agreement"]
    assert (agreement["n"], agreement["auroc"], agreement["coverage_at_risk"]) == (2, 0.5, 0.5)


def test_class_logits_yield_multiclass_metrics():
    logits = np.random.default_rng(3).normal(0, 2, (200, 3))
    labels = np.arange(200) % 3
    rows = [
        {"label": label} | {f"logit_{n}": value for n, value in enumerate(row)}
        for row, label in zip(logits, labels, strict=True)
    ]
    evaluation, probabilities = evaluate(rows), softmax(logits, axis=1)
    assert evaluation.accuracy == (logits.argmax(axis=1) == labels).mean()
    assert evaluation.methods["confidence"]["multiclass_log_loss"] == pytest.approx(
        metrics.log_loss(labels, probabilities)
    )
    assert evaluation.methods["confidence"]["multiclass_brier"] == pytest.approx(
        metrics.brier_score_loss(labels, probabilities)
    )


def test_json_output_has_metrics_and_groups(run_cli, questions_factory):
    run_cli("score", questions_factory(70), "-o out.jsonl", MOCK_OPTIONS)
    printed = run_cli("evaluate out.jsonl --json --by topic --by id --resamples 100").json()
    assert printed["n"] == 70
    for name in ("confidence", "agreement", "semantic_entropy"):
        metrics = printed["methods"][name]
        assert all(isinstance(metrics[metric], float) for metric in ("auroc", "ece", "brier", "aurc"))
        assert metrics["intervals"]["auroc"][0] < metrics["auroc"] < metrics["intervals"]["auroc"][1]
    assert [(name, group["n"], group["small"]) for name, group in printed["groups"]["topic"].items()] == [
        ("a", 35, False),
        ("b", 35, False),
    ]
    assert printed["groups"]["id"]["q3"]["small"]


def test_differing_shots_add_note(run_cli, questions_factory):
    for shots in (0, 5):
        run_cli("score", questions_factory(30), f"-o shots{shots}.jsonl --shots {shots}", MOCK_OPTIONS)
    assert "differ in their shots (shots0: 0; shots5: 5)" in run_cli("evaluate shots0.jsonl shots5.jsonl").out


def test_column_mapping_and_label_join(run_cli):
    Path("scores.csv").write_text(
        "Key;P;true_label;pred_label\na;0,9;cat;cat\nb;４０%;cat;dog\nc;0,2;;\n", encoding="utf-8"
    )
    columns = "--column id=key --column confidence=p --json"
    assert run_cli("evaluate scores.csv", columns).json()["accuracy"] == 0.5
    Path("labels.csv").write_text("id,correct\nc,no\nb,yes\nunknown,1\n")
    assert run_cli("evaluate scores.csv --labels labels.csv", columns).json()["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("confidence,correct\n0.5,1\n85,0\n", ["line 3", "from 0 to 1"]),
        ("confidence,correct\nhigh,1\n", ["line 2", "must be a number"]),
        ("confidence,correct\n0.5,2\n", ["line 2", "yes/no"]),
        ("confidence,correct\n0,5,1\n", ["line 2", "3 cells"]),
        ("score,correct\n0.5,1\n", ["--column confidence="]),
        ("confidence\n0.5\n", ["no labelled rows"]),
        ("", ["no rows"]),
    ],
)
def test_invalid_table_is_rejected(run_cli, text, expected_text):
    Path("table.csv").write_text(text)
    assert_cli_error(run_cli("evaluate table.csv"), *expected_text)


def test_long_answers_are_evaluated_by_sentence(run_cli):
    row = {"answer": "Oaks are trees. Oaks can swim", "samples": ["Oaks are trees."] * 2}
    write_jsonl(
        "in.jsonl",
        [
            row | {"sentence_labels": [True, False]},
            row | {"sentences": ["Oaks are", "can swim"], "sentence_labels": ["accurate", "major_inaccurate"]},
        ],
    )
    run_cli("score in.jsonl -o out.jsonl --kind long --cluster exact")
    assert [subset["start"] for subset in read_jsonl("out.jsonl")[1]["sentences"]] == [0, 21]
    printed = run_cli("evaluate out.jsonl --json").json()
    assert (printed["n"], printed["methods"]["confidence"]["auroc"]) == (4, 1)


def test_unknown_metric_raises_and_undefined_is_none():
    metrics = evaluate(make_rows(), resamples=0).methods["confidence"]
    assert metrics["multiclass_brier"] is None
    with pytest.raises(KeyError, match=r"^unknown metric 'AUROC'; did you mean 'auroc'"):
        metrics["AUROC"]


def test_long_id_memory_is_bounded():
    rows = make_rows(id=["x" * 500_000, *map(str, range(599))])
    tracemalloc.start()
    evaluate({"a": rows, "b": rows}, resamples=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000_000
