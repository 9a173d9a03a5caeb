"""Runs a batch job that writes exactly one record per input row, across interruptions."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from consensus.core.errors import ConsensusError
from consensus.core.progress import show_progress
from consensus.data.readers.inputs import open_input
from consensus.data.writers import atomic_write, get_writer
from consensus.jobs import manifest
from consensus.jobs.dataset import Dataset
from consensus.jobs.executor import JobExecutor, Task
from consensus.jobs.journal import Journal, RowState
from consensus.jobs.resume import ResumingReader, find_stale_rows
from consensus.jobs.summary import JobSummary
from consensus.pipeline.provenance import get_explicit_provenance_fields

if TYPE_CHECKING:
    from consensus.jobs.ray_executor import RayExecutor


@dataclass(frozen=True)
class RowSelection:
    """A subset of the input rows. `sample` is applied first, then `limit`, then `shard`."""

    sample: int | None = None
    limit: int | None = None
    shard: tuple[int, int] | None = None

    def build_mask(self, row_count: int, seed: int) -> NDArray[np.bool_]:
        selected_mask = np.ones(row_count, np.bool_)
        if self.sample is not None:
            selected_mask[np.random.default_rng(abs(seed)).permutation(row_count)[self.sample :]] = False
        if self.limit is not None and self.limit < selected_mask.sum():
            selected_mask[np.flatnonzero(selected_mask)[self.limit] :] = False
        if self.shard is not None:
            shard_index, shard_count = self.shard
            selected_mask &= np.resize(np.arange(shard_count) == shard_index, row_count)
        return selected_mask


def open_dataset(path: str | Path, task: Task) -> Dataset:
    return Dataset(open_input(path, task.settings), task.settings, task.needs_question)


def run_job(
    task: Task,
    path: str | Path,
    output: Path,
    selection: RowSelection,
    overwrite: bool = False,
    ray_executor: RayExecutor | None = None,
) -> JobSummary:
    write_output = get_writer(output)
    _validate_output_path(Path(path), output)
    with Journal(output) as journal, ExitStack() as stack:
        dataset = open_dataset(path, task)
        selected_mask = selection.build_mask(len(dataset), task.settings.seed)
        run_manifest = manifest.build_settings_manifest(task.model_pool) | asdict(selection) | {"command": task.command}
        del run_manifest["limit"]
        is_resumed = not overwrite and journal.resume_run(run_manifest, dataset.hashes)
        states = journal.read_states(len(dataset)) if is_resumed else np.zeros(len(dataset), np.uint8)
        provenance = task.current_provenance | {
            "insisted": sorted(get_explicit_provenance_fields(task.settings.explicit_fields))
        }
        stale_mask = np.zeros(len(dataset), np.bool_)
        if is_resumed and journal.validated_provenance != provenance:
            stale_mask = find_stale_rows(task, dataset, journal, states == RowState.DONE)
            states[stale_mask] = RowState.MISSING
        row_reader, pending_mask = (
            ResumingReader(dataset, journal, stale_mask),
            selected_mask & np.isin(states, (RowState.MISSING, RowState.RETRY)),
        )
        summary = JobSummary(output, processed_count=int((pending_mask & ~stale_mask).sum()))
        if pending_mask.any() or not is_resumed:
            requirements = task.validate_inputs(row_reader.scan_records(pending_mask))
            batch_size = (
                stack.enter_context(ray_executor.open_session(requirements))
                if ray_executor
                else task.load_models(requirements)
            )
            backend = (ray_executor or task.model_pool).selected_backend if requirements.uses_backend else None
            run_manifest |= manifest.build_model_manifest(task.model_pool, backend, requirements)
            if not is_resumed:
                journal.start_run(dataset.hashes)
            journal.save_manifest(run_manifest, None if stale_mask.any() else provenance)
            start_time = time.perf_counter()
            with show_progress(int(selected_mask.sum()), initial=int((selected_mask & ~pending_mask).sum())) as advance:
                JobExecutor(task, journal, advance, ray_executor).process_pending(
                    row_reader.read_records, pending_mask, states, batch_size
                )
            summary.seconds = time.perf_counter() - start_time

        def iter_output_lines() -> Iterator[bytes]:
            return summary.accumulate_statistics(
                record for row, _, record in journal.iter_results() if selected_mask[row]
            )

        with atomic_write(output) as temporary_path:
            write_output(temporary_path, iter_output_lines)
            journal.record_output_checksum(temporary_path)
    return summary


def _validate_output_path(source: Path, output: Path) -> None:
    if output.is_dir():
        raise ConsensusError(f"--output must be a file, got directory {output}")
    if source.is_dir() and output.resolve().is_relative_to(source.resolve()):
        raise ConsensusError(f"--output must be outside the input directory {source}, got {output}")
    if source.exists() and output.exists() and source.samefile(output):
        raise ConsensusError(f"--output {output} is the input file; use a different path")
