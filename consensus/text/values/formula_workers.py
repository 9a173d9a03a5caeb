"""Pool of `sympy_worker` subprocesses, with a time budget per row."""

import atexit
import json
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from pathlib import Path

from consensus.core.errors import ConsensusError

COMPARISON_TIMEOUT_SECONDS = 3.0
ROW_TIMEOUT_SECONDS = 5.0
_MAX_WORKERS = 4
_CACHE_SIZE = 1 << 14

type _Worker = subprocess.Popen[str]


class TimeBudget:
    """Remaining time for all formula comparisons of one row. Worker startup and queueing time are not counted."""

    def __init__(self) -> None:
        self.remaining_seconds = ROW_TIMEOUT_SECONDS


current_budget: ContextVar[TimeBudget | None] = ContextVar("current_budget", default=None)
_worker_slots = threading.BoundedSemaphore(_MAX_WORKERS)
_idle_workers: list[_Worker] = []
_verdict_cache: OrderedDict[tuple[str, str], bool | None] = OrderedDict()


def create_row_context() -> Context:
    """Return a copy of the current context with one shared `TimeBudget`, reusing the current budget if set."""
    context = copy_context()
    context.run(current_budget.set, current_budget.get() or TimeBudget())
    return context


def compare_latex(first: str, second: str, budget: TimeBudget) -> bool | None:
    """Return whether two formulas are equal, or None on a parse error or timeout. Deduct the time from `budget`."""
    with suppress(KeyError):
        return _verdict_cache[first, second]
    timeout = min(COMPARISON_TIMEOUT_SECONDS, budget.remaining_seconds)
    if timeout <= 0:
        return None
    with _worker_slots:
        worker = _acquire_worker()
        assert worker.stdin and worker.stdout
        start_time, response = time.monotonic(), ""
        try:
            print(json.dumps([first, second, timeout]), file=worker.stdin, flush=True)
            response = worker.stdout.readline()  # Empty if the worker exited on its timeout.
        finally:
            budget.remaining_seconds -= time.monotonic() - start_time
            if response:
                _idle_workers.append(worker)
            else:
                _stop_worker(worker)
    verdict: bool | None = json.loads(response or "null")
    if response or timeout == COMPARISON_TIMEOUT_SECONDS:  # Never cache a shortened timeout for other rows.
        _verdict_cache[first, second] = verdict
        if len(_verdict_cache) > _CACHE_SIZE:
            _verdict_cache.popitem(last=False)
    return verdict


def _acquire_worker() -> _Worker:
    with suppress(IndexError):
        while (worker := _idle_workers.pop()).poll() is not None:
            _stop_worker(worker)
        return worker
    command = [sys.executable, "-P", str(Path(__file__).with_name("sympy_worker.py"))]
    pipe = subprocess.PIPE
    worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    if not (worker.stdout and worker.stdout.readline()):
        _stop_worker(worker)
        raise ConsensusError("cannot compare formulas: the worker failed to load math-verify; reinstall consensus")
    return worker


def _stop_worker(worker: _Worker) -> None:
    worker.kill()
    worker.communicate()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle_workers:
        _stop_worker(_idle_workers.pop())
