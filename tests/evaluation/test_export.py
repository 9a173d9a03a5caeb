import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import MOCK_OPTIONS, assert_cli_error, write_jsonl

from consensus import evaluate

GENERATOR = np.random.default_rng(0)
INFORMATIVE_SCORES, NOISE = GENERATOR.random((2, 200))
CORRECT = GENERATOR.random(200) < INFORMATIVE_SCORES
SPECIAL_CHARACTER_NAME = "=a_b & 5%|*"


@pytest.fixture
def files(run_cli):
    for name, scores in (("small", NOISE), ("large", INFORMATIVE_SCORES)):
        rows = zip(scores.tolist(), (scores + INFORMATIVE_SCORES).tolist(), CORRECT.tolist(), strict=True)
        write_jsonl(
            f"{name}.jsonl",
            [{"confidence": a, SPECIAL_CHARACTER_NAME: b, "correct": is_correct} for a, b, is_correct in rows],
        )
    return ["evaluate small.jsonl large.jsonl --score", [SPECIAL_CHARACTER_NAME]]


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text(encoding="utf-8-sig").splitlines()))


def test_csv_table_has_values_and_intervals(run_cli, files):
    metrics = run_cli(*files, "--table out/t.csv --metric auroc --metric prr --json").json()["methods"][
        "large: confidence"
    ]
    first, second = read_csv("out/t.csv")
    assert (first["method"], second["method"]) == ("confidence", f"'{SPECIAL_CHARACTER_NAME}")
    assert [float(first[f"large prr{part}"]) for part in ("", " low", " high", " n")] == [
        metrics["prr"],
        *metrics["intervals"]["prr"],
        200,
    ]


def test_table_bolds_best_and_escapes_names(run_cli, files):
    metrics = run_cli(*files, "--table t.tex --json").json()["methods"][f"small: {SPECIAL_CHARACTER_NAME}"]
    cell = "{:.3f} [{:.3f}, {:.3f}]".format(metrics["auroc"], *metrics["intervals"]["auroc"])
    latex = Path("t.tex").read_text()
    assert latex.startswith("\\begin{tabular}{lcc}\n\\toprule\nmethod & small AUROC & large AUROC \\\\\n")
    assert rf"=a\_b \& 5\%\textbar{{}}* & \textbf{{{cell}}} & " in latex
    run_cli(*files, "--table t.md")
    assert rf"| =a_b \& 5%\|\* | **{cell}** | " in Path("t.md").read_text()


def test_lowest_error_is_best(run_cli):
    evaluate(confidence={"good": INFORMATIVE_SCORES, "noise": NOISE}, correct=CORRECT).save_table("t.md", "brier")
    assert "| good | **" in Path("t.md").read_text()


def test_curve_thresholds_use_original_range(run_cli):
    Path("in.csv").write_text("loss,correct\n0.5,1\n2,1\n2,0\n7,0\n")
    run_cli("evaluate in.csv --score loss --lower-is-surer loss --curve curve.csv")
    points = [float(row[name]) for row in read_csv("curve.csv") for name in ("threshold", "coverage", "risk")]
    assert points == pytest.approx([0.5, 1 / 4, 0, 2, 3 / 4, 1 / 3, 7, 1, 1 / 2])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ("--table t.docx", ".tex"),
        ("--table t.md --metric aurok", "auroc"),
        ("--curve in.csv", "an input"),
        ("--metric ece", "--table"),
    ],
)
def test_invalid_export_options_are_rejected(run_cli, options, expected_text):
    Path("in.csv").write_text("confidence,correct\n0.5,1\n")
    assert_cli_error(run_cli("evaluate in.csv", options), expected_text)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_to_frame_returns_long_format(run_cli, questions_factory, library):
    run_cli("score", questions_factory(60), "-o scored.jsonl", MOCK_OPTIONS)
    result = evaluate("scored.jsonl", by="topic", by_k=True, resamples=0)
    frame = result.to_frame(library=library)
    actual = dict(
        zip(zip(frame["method"], frame["metric"], frame["calibrated"], strict=True), frame["value"], strict=True)
    )
    assert actual["agreement", "auroc", False] == result.methods["agreement"]["auroc"]
    assert set(result.to_frame("groups", library)["group"]) == {"a", "b"}
    assert max(result.to_frame("by_k", library)["k"]) == 10
    assert max(result.to_frame("curve", library)["coverage"]) <= 1


def test_file_name_keeps_model_version(run_cli):
    for name in ("llama-3.1-8b.jsonl", "1.7B.scored.jsonl"):
        write_jsonl(name, [{"confidence": 0.5, "correct": 1}])
    assert list(evaluate("llama-3.1-8b.jsonl", "1.7B.scored.jsonl").files) == ["llama-3.1-8b", "1.7B"]
