"""Timeouts and lifetime of the subprocesses that compare formulas."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from consensus import Estimator
from consensus.text.values import formula_workers
from consensus.text.values.formula_workers import TimeBudget, compare_latex

SLOW_FORMULA = "(x+%d)^{9999}"


def wait_until(predicate, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.02)
    return predicate()


def test_time_budget_is_per_row(monkeypatch):
    monkeypatch.setattr(formula_workers, "ROW_TIMEOUT_SECONDS", 2.0)
    stopped_workers, stop_worker = [], formula_workers._stop_worker
    monkeypatch.setattr(
        formula_workers, "_stop_worker", lambda worker: (stopped_workers.append(worker), stop_worker(worker))
    )
    rows = [
        {"question": "What is it?", "samples": [SLOW_FORMULA % term for term in range(1, 9)]},
        {"question": "What is it?", "samples": ["y+y", "2y"]},
    ]
    slow_record, fast_record = Estimator(cluster="exact").score(rows)
    assert (slow_record.clusters, fast_record.clusters) == (list(range(8)), [0, 0])
    assert len(stopped_workers) == 1


def test_slow_comparison_does_not_block_other_threads(monkeypatch):
    monkeypatch.setattr(formula_workers, "COMPARISON_TIMEOUT_SECONDS", 120.0)
    monkeypatch.setattr(formula_workers, "ROW_TIMEOUT_SECONDS", 120.0)
    assert compare_latex("z+z", "2z", TimeBudget())
    worker = formula_workers._idle_workers[-1]
    with ThreadPoolExecutor(1) as pool:
        slow_comparison = pool.submit(compare_latex, SLOW_FORMULA % 100, SLOW_FORMULA % 101, TimeBudget())
        try:
            assert wait_until(lambda: worker not in formula_workers._idle_workers, 10)
            assert compare_latex("z+z+z", "3z", TimeBudget())
            assert not slow_comparison.done()
        finally:
            worker.kill()
    assert slow_comparison.result() is None


@pytest.mark.skipif(sys.platform != "linux", reason="on other platforms a worker exits only on its timeout")
def test_busy_worker_exits_when_parent_is_killed():
    script = f"""
import json
from consensus.text.values import formula_workers
worker = formula_workers._acquire_worker()
print(json.dumps([{SLOW_FORMULA % 1!r}, {SLOW_FORMULA % 2!r}, 60]), file=worker.stdin, flush=True)
print(worker.pid, flush=True)
worker.wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        status_path = Path(f"/proc/{int(parent.stdout.readline())}/status")
        assert wait_until(lambda: "State:\tR" in status_path.read_text(), 10)
        parent.kill()

    def has_exited():
        try:
            return "State:\tZ" in status_path.read_text()
        except OSError:
            return True

    assert wait_until(has_exited, 5)
