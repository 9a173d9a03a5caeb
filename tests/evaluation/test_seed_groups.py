import csv
from functools import cache
from statistics import fmean, stdev

import pytest
from helpers import make_mock_estimator

from consensus import evaluate


@cache
def score_run(model="a", seed=0, start=0, **options):
    rows = [{"question": f"Item {index}?", "answers": ["Oslo"]} for index in range(start, start + 30)]
    options = {"methods": "agreement,discrete_entropy", "k": 4} | options
    return make_mock_estimator(model=model, seed=seed, **options).score(rows)


def test_table_has_mean_and_std_per_model_and_data_set(tmp_path):
    runs = {
        f"{model}_{data_set}_seed{seed}": score_run(model, seed, start)
        for model in "ab"
        for data_set, start in (("nq", 0), ("trivia", 100))
        for seed in range(3)
    }
    evaluation = evaluate(runs, resamples=0, by_k=True)
    assert list(evaluation.seed_groups) == ["a_nq", "a_trivia", "b_nq", "b_trivia"]
    for suffix in ("csv", "tex"):
        evaluation.save_table(tmp_path / f"table.{suffix}", "auroc", "calibrated_ece")
    rows = {row["method"]: row for row in csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines())}
    assert list(rows)[:4] == ["agreement", "agreement (k = 2)", "agreement (k = 3)", "discrete_entropy"]
    per_seed = [evaluation.methods[f"b_nq_seed{seed}: agreement"] for seed in range(3)]
    for metric, values in {
        "auroc": [metrics["auroc"] for metrics in per_seed],
        "calibrated_ece": [metrics.calibrated.estimates["ece"].value for metrics in per_seed],
    }.items():
        mean, std = fmean(values), stdev(values)
        assert std > 0
        actual = [float(rows["agreement"][f"b_nq {metric}{part}"]) for part in ("", " std", " seeds", " n")]
        assert actual == pytest.approx([mean, std, 3, 30])
        assert rf"{mean:.3f} $\pm$ {std:.3f}" in (tmp_path / "table.tex").read_text()
        assert f"{mean:.3f} ± {std:.3f}" in evaluation.table()
        assert evaluation.to_dict()["seed_groups"]["b_nq"]["methods"]["agreement"][metric] == {"mean": mean, "std": std}
    assert "_seed" not in evaluation.table()


@pytest.mark.parametrize(
    ("runs", "expected_groups"),
    [
        ({"llama-3_s3": {"seed": 3}, "llama-3_s4": {"seed": 4}}, ["llama-3"]),
        ({"seed1/m-1.jsonl": {"seed": 1}, "seed02/m-1.jsonl": {"seed": 2}}, ["m-1.jsonl"]),
        ({"w": {}, "x": {"seed": 1}, "y": {"model": "b"}, "z": {"model": "b", "seed": 1}}, ["a", "b"]),
        ({"w": {}, "x": {"seed": 1}, "y": {"k": 3}, "z": {"k": 3, "seed": 1}}, ["w + x", "y + z"]),
        ({"subset-0": {}, "subset-1": {"seed": 1, "start": 10}, "other": {"model": "b"}}, ["subset", "other"]),
        ({"nq-0": {}, "trivia-1": {"seed": 1, "start": 100}}, ["nq-0", "trivia-1"]),
        ({"run-0": {}, "run-1": {"seed": 1, "temperature": 0.5}}, ["run-0", "run-1"]),
        ({"run-0": {}, "run-1": {"seed": 1, "grader": "exact"}}, ["run-0", "run-1"]),
        ({"run": {}, "copy": {}}, ["run", "copy"]),
    ],
)
def test_only_runs_that_differ_in_seed_are_grouped(runs, expected_groups):
    evaluation = evaluate({name: score_run(**options) for name, options in runs.items()}, resamples=0)
    assert list(evaluation.seed_groups) == expected_groups


def test_tables_are_grouped_by_seed_column_and_name(tmp_path):
    def make_rows(seed, labels):
        return [{"seed": seed, "confidence": 0.2 * index, "correct": label} for index, label in enumerate(labels)]

    runs = {"bert-1": make_rows(1, [0, 1]), "bert-2": make_rows(2, [1, 1]), "t5-3": make_rows(3, [0, 1])}
    evaluate(runs, resamples=0).save_table(tmp_path / "table.md")
    assert (tmp_path / "table.md").read_text("utf-8").splitlines() == [
        "| method | bert AUROC | t5-3 AUROC |",
        "| --- | --- | --- |",
        "| confidence | - | 1.000 |",
        "| accuracy | 0.750 ± 0.354 | 0.500 |",
        "| n | 2 | 2 |",
        "| seeds | 2 | 1 |",
    ]
