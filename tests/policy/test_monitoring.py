import numpy as np
import pytest
from helpers import make_mock_estimator, write_jsonl
from scipy.stats import binomtest

from consensus import calibrate, monitor
from consensus.core.errors import ABANDONED_STREAM
from consensus.core.records import FORMAT, Record, mark_failed


def generate_traffic(seed, count=900, power=1.0, accuracy_drop=0.0, is_labeled=True):
    generator = np.random.default_rng(seed)
    scores = generator.random(count) ** power
    correct = generator.random(count) < scores - accuracy_drop
    return [
        {
            "confidence": float(score),
            "correct": bool(is_correct) if is_labeled else None,
            "team": "abc"[n % 3],
            "day": f"2027-0{1 + n % 7}-15",
        }
        for n, (score, is_correct) in enumerate(zip(scores, correct, strict=True))
    ]


@pytest.mark.parametrize("options", [{"max_risk": 0.25}, {"coverage": 0.5}])
def test_family_wise_false_alarm_rate(options):
    alarms = sum(
        bool(
            monitor(
                generate_traffic(seed + 1000),
                calibrate(generate_traffic(seed), by="team", calibrator="platt", **options),
                by="day",
            ).alarms
        )
        for seed in range(60)
    )
    assert binomtest(alarms, 60, 0.05, alternative="greater").pvalue > 0.05


def test_drift_alarm_identifies_period_without_labels():
    policy = calibrate(generate_traffic(0, 3000), max_risk=0.25)
    shifted = [row | {"day": "2027-09-15"} for row in generate_traffic(2, 150, power=3, is_labeled=False)]
    monitoring_result = monitor(generate_traffic(1, 3000, is_labeled=False) + shifted, policy, by="day")
    assert "drift in day 2027-09" in monitoring_result.alarms
    assert all("2027-09" in alarm for alarm in monitoring_result.alarms)
    assert "risk is unknown" in repr(monitoring_result)


def test_risk_alarm_sets_exit_status(run_cli):
    calibrate(generate_traffic(0, 3000), max_risk=0.25).save("policy.json")
    write_jsonl("fine.jsonl", generate_traffic(1))
    write_jsonl("worse.jsonl", generate_traffic(1, accuracy_drop=0.2))
    assert run_cli("monitor fine.jsonl --policy policy.json").status == 0
    result = run_cli("monitor worse.jsonl --policy policy.json --json")
    assert (result.status, result.json()["alarms"]) == (1, ["risk in all rows"])
    assert result.json()["risk_interval"][0] > 0.25


def test_abandoned_streams_are_not_abstentions(tmp_path):
    records = make_mock_estimator().score([{"question": f"Q{n}?", "answers": ["Oslo"]} for n in range(200)])
    abandoned = [
        mark_failed(Record(id=f"a{n}", question="Q?", meta={"format": FORMAT}), ABANDONED_STREAM) for n in range(80)
    ]
    write_jsonl(tmp_path / "log.jsonl", [record.to_dict() for record in records + abandoned])
    monitoring_result = monitor(tmp_path / "log.jsonl", calibrate(records, coverage=0.8))
    assert (monitoring_result.to_dict()["n"], monitoring_result.alarms) == (200, [])
