import pytest

from consensus import ConsensusError, calibrate
from consensus.policy.config import CalibrationConfig
from consensus.policy.schema import ThresholdRule


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, ThresholdRule("none")),
        ({"max_risk": 0.1}, ThresholdRule("risk", max_risk=0.1, delta=0.05)),
        ({"error_cost": 0.5, "deferral_cost": 0.1}, ThresholdRule("cost", error_cost=0.5, deferral_cost=0.1)),
        ({"coverage": 1}, ThresholdRule("coverage", coverage=1)),
        ({"threshold": 0}, ThresholdRule("fixed", threshold=0)),
        ({"threshold": 1}, ThresholdRule("fixed", threshold=1)),
        ({"agree": "1/4"}, ThresholdRule("fixed", threshold=0.25)),
        ({"agree": "5 of 5"}, ThresholdRule("fixed", threshold=1)),
    ],
)
def test_config_selects_rule(options, rule):
    assert CalibrationConfig(**options).rule == rule


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        *(({name: value}, r"in \(0, 1\), got") for name in ("max_risk", "delta") for value in (0, 1)),
        *(({"coverage": value}, r"in \(0, 1\], got") for value in (0, 1.01)),
        *(({"error_cost": value, "deferral_cost": 1}, "positive and finite") for value in (None, 0, float("inf"))),
        *(({"agree": value}, "like 4/5") for value in ("0/5", "6/5", "most")),
        *(
            ({"calibrator": "combination", name: value}, "uses all scores")
            for name, value in (("method", "support"), ("agree", "4/5"), ("early_stop", True))
        ),
        ({"calibrator": "beta"}, "calibrator must be"),
        ({"objective": "brier"}, "objective must be"),
    ],
)
def test_invalid_config_is_rejected(options, expected_message):
    with pytest.raises(ConsensusError, match=expected_message):
        CalibrationConfig(**options)


def test_method_accepts_calibrator_name():
    assert CalibrationConfig(method="platt") == CalibrationConfig(calibrator="platt")
    assert CalibrationConfig(method="platt", calibrator="isotonic").calibrator == "isotonic"


@pytest.mark.parametrize("threshold", [-0.01, 1.01])
def test_out_of_range_threshold_is_rejected(threshold):
    data = {"confidence": [0, 1] * 5, "correct": [0, 1] * 5}
    assert calibrate(**data, threshold=round(threshold)).groups["all"].threshold == round(threshold)
    with pytest.raises(ConsensusError, match=r"threshold must be in \[0, 1\]"):
        calibrate(**data, threshold=threshold)
