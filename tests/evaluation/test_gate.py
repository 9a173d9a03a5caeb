from pathlib import Path

import pytest
from helpers import assert_cli_error

# `confidence` has AUROC 0.75 and a Brier score of 0.2625; `margin` has AUROC 1.
TABLE = "confidence,margin,correct\n0.9,4,1\n0.4,3,1\n0.8,2,0\n0.2,1,0\n"


@pytest.fixture(autouse=True)
def write_table(run_cli):
    Path("run.csv").write_text(TABLE)


@pytest.mark.parametrize(
    ("options", "expected_lines"),
    [
        ("--fail-under auroc=0.75 --fail-over auroc=0.75 --fail-over brier=0.2625", []),
        ("--fail-under auroc=0.8", ["auroc of confidence is 0.75, expected at least 0.8"]),
        ("--fail-under margin:auroc=0.8", []),
        (
            "--fail-over brier=0.1 --fail-under accuracy=0.6 --fail-under n=5 --fail-under auroc=0.7",
            [
                "accuracy of run is 0.5, expected at least 0.6",
                "n of confidence is 4, expected at least 5",
                "brier of confidence is 0.2625, expected at most 0.1",
            ],
        ),
        ("--fail-over calibrated_ece=1", ["calibrated_ece of confidence is undefined, expected at most 1"]),
    ],
)
def test_exit_status_reports_violations(run_cli, options, expected_lines):
    result = run_cli("evaluate run.csv --score margin --resamples 0 --json --table table.md", options)
    assert result.err.splitlines() == [f"failed: {line}" for line in expected_lines]
    assert result.status == bool(expected_lines)
    assert result.json()["n"] == 4
    assert Path("table.md").exists()


def test_limit_applies_to_each_file(run_cli):
    Path("better.csv").write_text("confidence,correct\n0.9,1\n0.2,0\n")
    Path("one_class.csv").write_text("confidence,correct\n0.9,1\n")
    result = run_cli("evaluate better.csv run.csv one_class.csv --resamples 0 --fail-under auroc=0.8")
    assert result.err.splitlines() == [
        "failed: auroc of run: confidence is 0.75, expected at least 0.8",
        "failed: auroc of one_class: confidence is undefined, expected at least 0.8",
    ]


def test_limit_applies_to_every_score_without_confidence(run_cli):
    Path("run.csv").write_text(TABLE.replace("confidence", "other"))
    result = run_cli("evaluate run.csv --score margin --score other --resamples 0 --fail-under auroc=0.8")
    assert (result.status, result.err) == (1, "failed: auroc of other is 0.75, expected at least 0.8\n")


@pytest.mark.parametrize(
    ("limit", "expected_text"),
    [
        ("0.8", "METRIC=VALUE"),
        ("auroc", "METRIC=VALUE"),
        ("auroc=", "--fail-under"),
        ("auroc=nan", "--fail-under"),
        ("auroc=high", "--fail-under"),
        ("aurok=0.8", "'auroc'"),
        ("confidense:auroc=0.8", "'confidence'"),
    ],
)
def test_invalid_limit_is_an_error(run_cli, limit, expected_text):
    assert_cli_error(run_cli("evaluate run.csv --resamples 0 --fail-under", limit), expected_text)
