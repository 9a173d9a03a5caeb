"""Scores a job's batches in Ray Data actors, each with its own `Estimator`. Only the driver writes the journal."""

import logging
import os
import pickle
import secrets
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from itertools import chain, islice
from pathlib import Path
from typing import Any

from consensus.backends import select_backend
from consensus.core.config import Settings
from consensus.core.errors import BackendDeadError, ConsensusError, build_missing_extra_error
from consensus.core.records import Record
from consensus.jobs.dataset import IndexedRecord, mark_crashed
from consensus.pipeline.estimator import Estimator
from consensus.pipeline.model_pool import ModelPool, ResourceRequirements

_ROWS_PER_WORKER = 100_000
"""Rows per worker in one Ray dataset, which bounds the driver's memory. Models are reloaded for each dataset."""
_MIN_GPU_BATCH_SIZE = 256
_MAX_BATCH_ATTEMPTS, _MAX_ROW_ATTEMPTS = 2, 2
_MAX_ENGINE_FAILURES_PER_WORKER = 2 * (_MAX_BATCH_ATTEMPTS + _MAX_ROW_ATTEMPTS)
"""Consecutive failures. One row that crashes the engine causes at most half as many."""
_LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray replaces 127.0.0.1 with a routable address.
    # By default Ray writes its token under the temporary HOME, where the workers do not look for it.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


class RayExecutor:
    def __init__(self, options: dict[str, Any], worker_count: int, address: str | None = None) -> None:
        self._options, self._worker_count, self._address = options, worker_count, address
        self._settings = Settings.from_options(**options)
        self._requirements = ResourceRequirements()
        self._has_gpus = False
        self.selected_backend = select_backend(self._settings)

    @contextmanager
    def open_session(self, requirements: ResourceRequirements) -> Iterator[int]:
        """Connect to Ray and yield the batch size. A worker resolves `auto`, since the driver may have no GPU."""
        defaults = _LOCAL_CLUSTER_ENVIRONMENT if self._address is None else {}
        with _patch_environment(defaults, overwrite=False), _init_ray(self._address, self._worker_count) as ray:
            self._ray, self._requirements = ray, requirements
            self._has_gpus = ray.cluster_resources().get("GPU", 0) > 0
            if self._has_gpus and self._settings.backend == "auto":
                self.selected_backend = ray.get(ray.remote(num_gpus=1)(select_backend).remote(self._settings))
            default_batch_size = max(self.selected_backend.batch_size, _MIN_GPU_BATCH_SIZE * self._has_gpus)
            yield self._settings.batch_size or default_batch_size

    def score_batches(
        self, batches: Iterable[list[IndexedRecord]]
    ) -> Iterator[tuple[list[IndexedRecord], list[Record]]]:
        """Yield each batch with its scored records, in completion order."""
        import pyarrow as pa

        ray, remaining_batches = self._ray, iter(batches)
        attempt_tracker = ray.remote(num_cpus=0)(_AttemptTracker).remote(self._worker_count)
        concurrency = self._count_concurrent_batches()
        options = self._options | ({"policy": _load_policy(self._settings.policy)} if self._settings.policy else {})
        for first_batch in remaining_batches:
            window = chain(
                [first_batch], islice(remaining_batches, _ROWS_PER_WORKER * self._worker_count // len(first_batch))
            )
            blocks = [ray.put(pa.table({"batch": [pickle.dumps(batch)]})) for batch in window]
            scored = ray.data.from_arrow_refs(blocks).map_batches(
                _Worker,
                batch_size=None,
                batch_format="pyarrow",
                fn_constructor_args=(options, self._requirements, attempt_tracker, concurrency),
                compute=ray.data.ActorPoolStrategy(
                    size=min(self._worker_count, len(blocks)),
                    max_concurrent_calls_per_actor=concurrency,
                    max_tasks_in_flight_per_actor=concurrency + 1,
                    enable_true_multi_threading=True,
                ),
                **self._compute_worker_resources(),
            )
            for table in scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for payload in table["batch"].to_pylist():
                    if isinstance(result := pickle.loads(payload), Exception):
                        raise result
                    yield result

    def _count_concurrent_batches(self) -> int:
        """Return the batches in flight in one worker. With several, one is sampled while another is clustered."""
        backend = self.selected_backend
        if not self._requirements.uses_backend:
            return 1
        return 3 if backend.batches_continuously else 2 if backend.concurrent else 1

    def _compute_worker_resources(self) -> dict[str, float]:
        """Return one worker's resource request. An unsatisfiable request raises, since Ray would wait indefinitely."""
        requirements, settings, available = self._requirements, self._settings, self._ray.cluster_resources()
        gpus = max(
            self.selected_backend.gpu_count * requirements.uses_backend,
            bool(ModelPool(settings).get_judge_models(requirements)),
        )
        gpus *= self._has_gpus if settings.device is None else settings.device.startswith("cuda")
        if self._address is None and gpus * self._worker_count > available.get("GPU", 0):
            raise ConsensusError(
                f"--workers {self._worker_count} requires {gpus * self._worker_count} GPUs, found "
                f"{available.get('GPU', 0):g}"
            )
        cores = min(
            node["Resources"]["CPU"] for node in self._ray.nodes() if node["Alive"] and "CPU" in node["Resources"]
        )
        return {"num_gpus": gpus, "num_cpus": 1 if gpus else max(1, min(cores, available["CPU"] // self._worker_count))}


class _AttemptTracker:
    """Counts attempts, so that a row that crashes its actor is isolated instead of retried indefinitely."""

    def __init__(self, worker_count: int) -> None:
        self._attempts: Counter[tuple[int, int]] = Counter()
        self._engine_failure_count, self._max_engine_failures = 0, _MAX_ENGINE_FAILURES_PER_WORKER * worker_count

    def start_attempt(self, first_row: int, row_count: int) -> int:
        self._attempts[first_row, row_count] += 1
        return self._attempts[first_row, row_count]

    def finish_attempt(self, first_row: int, row_count: int) -> None:
        del self._attempts[first_row, row_count]
        self._engine_failure_count = 0

    def record_engine_failure(self) -> bool:
        """Return whether to restart the actor. It is pointless once engines keep failing without a finished batch."""
        self._engine_failure_count += 1
        return self._engine_failure_count <= self._max_engine_failures


class _Worker:
    """Ray calls it from `concurrency` threads."""

    def __init__(
        self, options: dict[str, Any], requirements: ResourceRequirements, attempt_tracker: Any, concurrency: int
    ) -> None:
        self._options, self._requirements, self._attempt_tracker = options, requirements, attempt_tracker
        self._estimator: Estimator | None = None
        self._concurrency, self._slots = concurrency, threading.Semaphore(concurrency)
        self._slots_lock, self._lifecycle_lock = threading.Lock(), threading.Lock()

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        return pa.table(
            {"batch": [pickle.dumps(self._score_batch(pickle.loads(b))) for b in table["batch"].to_pylist()]}
        )

    def _score_batch(self, batch: list[IndexedRecord]) -> tuple[list[IndexedRecord], list[Record]] | ConsensusError:
        """Score `batch`. A job-level error is returned as a value, so that the driver can report it in one line."""
        import ray

        try:
            with self._lifecycle_lock:
                if self._estimator is None:
                    estimator = Estimator(**self._options)
                    estimator.load_models(self._requirements)
                    self._estimator = estimator
            with self._acquire_slots(1):
                if records := self._attempt_scoring(batch, len(batch), _MAX_BATCH_ATTEMPTS):
                    return batch, records
            with self._acquire_slots(self._concurrency):  # A crash must be attributable to one row.
                return batch, [
                    (self._attempt_scoring([row], 0, _MAX_ROW_ATTEMPTS) or [mark_crashed(row)])[0] for row in batch
                ]
        except BackendDeadError as error:
            with self._lifecycle_lock:
                if ray.get(self._attempt_tracker.record_engine_failure.remote()):
                    os._exit(1)  # Ray restarts the actor, with a new engine, and retries its batches.
            return error
        except ConsensusError as error:
            return error

    @contextmanager
    def _acquire_slots(self, slot_count: int) -> Iterator[None]:
        with ExitStack() as slots:
            with self._slots_lock:  # Two threads that each hold some of the slots would deadlock.
                for _ in range(slot_count):
                    slots.enter_context(self._slots)
            yield

    def _attempt_scoring(self, batch: Sequence[IndexedRecord], size: int, max_attempts: int) -> list[Record] | None:
        import ray

        assert self._estimator is not None
        self._estimator.model_pool.check_health()  # An engine that is already dead must not cost these rows an attempt.
        if ray.get(self._attempt_tracker.start_attempt.remote(batch[0].row_index, size)) > max_attempts:
            return None
        [records] = self._estimator.score_batches([[indexed.record for indexed in batch]])
        ray.get(self._attempt_tracker.finish_attempt.remote(batch[0].row_index, size))
        return records


def _load_policy(policy: Any) -> Any:
    from consensus.pipeline.stages.decision import DecisionStage

    return DecisionStage(policy).policy


@contextmanager
def _patch_environment(variables: dict[str, str], overwrite: bool = True) -> Iterator[None]:
    """Set `variables` in `os.environ`, and on exit restore or unset them. `ray.init` accepts no environment."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables if overwrite else variables | previous)
    try:
        yield
    finally:
        for name in variables.keys() - previous:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def _init_ray(address: str | None, worker_count: int) -> Iterator[Any]:
    """Connect to the cluster at `address`, or start a loopback-only cluster with telemetry disabled."""
    try:
        import ray
        import ray.data

        from consensus.jobs.reaper import reap_ray_processes
    except ImportError as error:
        raise build_missing_extra_error("Ray", "ray", error) from error
    logging_options = {"logging_level": logging.ERROR, "log_to_driver": False}
    # Ray prints notices to stdout, which is reserved for results.
    reaper = reap_ray_processes() if address is None else nullcontext()
    with tempfile.TemporaryDirectory() as temporary_home, redirect_stdout(sys.stderr), reaper:
        if address is None:
            # A new cluster queries cloud metadata addresses unless this file exists in its HOME.
            Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
            runtime_env = {"env_vars": {"HOME": str(Path.home())}}
            with _patch_environment({"USERPROFILE" if os.name == "nt" else "HOME": temporary_home}):
                local_options = {
                    "include_dashboard": False,
                    "_node_ip_address": "127.0.0.1",
                    "runtime_env": runtime_env,
                }
                ray.init("local", num_cpus=max(worker_count, os.cpu_count() or 1), **local_options, **logging_options)
        else:
            try:
                ray.init(address, **logging_options)
            except (ConnectionError, ValueError) as error:
                raise ConsensusError(f"cannot reach a Ray cluster at --ray-address {address}") from error
        try:
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            yield ray
        finally:
            ray.shutdown()
