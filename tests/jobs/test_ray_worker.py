"""One actor's logic, called in this process."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from consensus import MockBackend, Record
from consensus.core.errors import BackendDeadError
from consensus.jobs.dataset import IndexedRecord
from consensus.jobs.ray_executor import _AttemptTracker, _Worker
from consensus.pipeline.model_pool import ResourceRequirements


class ActorExitError(Exception):
    pass


class LocalActorHandle:
    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self._actor, name))


@pytest.fixture
def make_worker(monkeypatch):
    def raise_exit(_):
        raise ActorExitError

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda result: result))
    monkeypatch.setattr("consensus.jobs.ray_executor.os", SimpleNamespace(_exit=raise_exit))
    tracker, requirements = LocalActorHandle(_AttemptTracker(1)), ResourceRequirements(needs_self_evaluation=True)
    return lambda backend: _Worker({"backend": backend, "cluster": "exact"}, requirements, tracker, 3)


def make_batch(*row_indices):
    return [IndexedRecord(row, ("", row), Record(id=str(row), question=f"What is item {row}?")) for row in row_indices]


def test_batches_of_one_actor_are_sampled_concurrently(make_worker):
    class RendezvousBackend(MockBackend):
        batches_continuously = True

        def generate(self, requests, temperature):
            barrier.wait(5)
            return super().generate(requests, temperature)

    barrier, worker = threading.Barrier(3), make_worker(RendezvousBackend())
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(worker._score_batch, map(make_batch, range(3))))
    assert [(record.id, record.error) for _, [record] in results] == [("0", None), ("1", None), ("2", None)]


def test_actor_restarts_until_engines_keep_dying(make_worker):
    class DyingBackend(MockBackend):
        def generate(self, requests, temperature):
            raise BackendDeadError("the engine has stopped")

    for _ in range(8):
        with pytest.raises(ActorExitError):
            make_worker(DyingBackend())._score_batch(make_batch(*range(10)))
    assert isinstance(make_worker(DyingBackend())._score_batch(make_batch(*range(10))), BackendDeadError)
