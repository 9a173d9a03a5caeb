import numpy as np
import pytest
from helpers import make_mock_estimator

from consensus.data.score_loader import ScoreLoader
from consensus.policy.early_stopping import (
    StoppingBounds,
    compute_bounded_scores,
    compute_partial_scores,
    simulate_early_stopping,
)
from consensus.scores.subsampling import compute_running_scores

# Bounds after 1 and 2 of 4 samples.
BOUNDS = [
    StoppingBounds(1, so_far=[0, 1], low=[0, 0.3], expected=[0.2, 0.8], high=[0.6, 1]),
    StoppingBounds(2, so_far=[0, 0.5, 1], low=[0, 0.35, 0.7], expected=[0.1, 0.45, 0.9], high=[0.2, 0.65, 1]),
]


def score_patterns(*patterns, answer="Oslo"):
    """Score one record per pattern, in which "y" is a sample that agrees with the answer."""
    samples = [["Oslo" if letter == "y" else "Rome" for letter in pattern] for pattern in patterns]
    return make_mock_estimator().score(
        [{"question": "Where?", "answer": answer, "samples": row_samples} for row_samples in samples]
    )


def to_score_table(records):
    return ScoreLoader().load_table(records)


def compute_bounded_score(pattern, round_bounds=BOUNDS):
    row = score_patterns(pattern.ljust(4, "n"))[0].to_dict()
    row["samples"] = row["samples"][: len(pattern)]
    return compute_bounded_scores(round_bounds, [row], "agreement", np.array([pattern.count("y") / len(pattern)]))[0]


def test_bounds_interpolate_linearly():
    assert np.ravel(BOUNDS[0].interpolate_bounds(np.array([0.5]))) == pytest.approx([0.15, 0.5, 0.8])


def test_should_stop_when_bounds_exclude_threshold():
    assert BOUNDS[1].should_stop(np.full(4, 0.5), np.array([0.35, 0.36, 0.65, 0.66])).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_running_scores_follow_sample_order():
    [record] = score_patterns("ynny")
    assert compute_running_scores(record, "agreement", [0, 1, 2, 3], [1, 3, 4, 5]) == pytest.approx([1, 1 / 3, 2 / 4])
    assert compute_running_scores(record, "agreement", [1, 3, 0, 2], [1, 3]) == pytest.approx([0, 2 / 3])


def test_partial_score_is_nan_for_missing_samples_or_refusal():
    [full] = rows = [record.to_dict() for record in score_patterns("yny")]
    rows += [full | {"samples": None}, full | {"refused": True}, full | {"confidence_by": {}}]
    after = compute_partial_scores(rows, "agreement", [2, 4])
    np.testing.assert_equal(after, {2: [0.5, np.nan, np.nan, np.nan], 4: [np.nan] * 4})


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("y", 0.8), ("yn", 0.45), ("ynyn", 0.5), ("yynn", 0.7), ("nnyy", 0.2), ("ynyy", 0.65), ("nyyy", 0.6)],
)
def test_bounded_score_is_clipped_per_round(pattern, expected):
    assert compute_bounded_score(pattern) == pytest.approx(expected)


def test_earlier_bounds_take_precedence():
    assert (
        compute_bounded_score(
            "ynyn", [StoppingBounds(1, [0], [0.8], [0.9], [1]), StoppingBounds(2, [0], [0], [0.1], [0.2])]
        )
        == 0.8
    )


@pytest.mark.parametrize(
    ("threshold", "drawn"),
    [
        (0.25, ["y", "y", "nn", "ny"]),
        (0.5, ["yy", "ynyn", "nn", "nyyy"]),
        (0.68, ["yy", "yn", "n", "n"]),
        (None, ["y", "y", "n", "n"]),
    ],
)
def test_simulated_score_matches_truncated_samples(threshold, drawn):
    full = to_score_table(score_patterns("yynn", "ynyn", "nnyy", "nyyy"))
    assert simulate_early_stopping(BOUNDS, full, "agreement", threshold) == pytest.approx(
        [compute_bounded_score(pattern) for pattern in drawn]
    )


def test_simulated_score_is_nan_for_refusal():
    assert np.isnan(
        simulate_early_stopping(BOUNDS, to_score_table(score_patterns("yyyy", answer="I don't know")), "agreement", 0.5)
    ).all()
