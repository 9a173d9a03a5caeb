"""The checkpoint directory next to a job's output: the run manifest and all committed results.

OUTPUT.journal/
    lock                    file lock held by the single writer
    run.json                format version, manifest, validated provenance and output checksums
    input.npy               a hash of each input row
    strikes.json            the rows in flight, and each row's crash count
    FIRST-SEQUENCE-CRC.rows a shard: lines of "row state record", sorted from row FIRST; the highest sequence wins
"""

import hashlib
import heapq
import json
import logging
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self
from zlib import crc32

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from consensus.core.errors import ConsensusError, format_count
from consensus.core.records import is_scored
from consensus.core.redaction import redact_options
from consensus.data.writers import atomic_write
from consensus.pipeline.provenance import find_stale_fields

logger = logging.getLogger("consensus")

FORMAT = 2
_SHARD_NAME_PATTERN = re.compile(r"(\d+)-(\d+)(?:-[0-9a-f]{8})?\.rows")
OVERWRITE_HINT = "use another output, or --overwrite to start again"


class RowState(IntEnum):
    MISSING = 0
    DONE = 1
    FAILED = 2
    RETRY = 3


RowResult = tuple[int, RowState, bytes]


class Journal:
    def __init__(self, output: Path) -> None:
        self.output = output
        self.directory = output.with_name(f"{output.name}.journal")
        self._lock = FileLock(self.directory / "lock", timeout=0)
        self._run_metadata: dict[str, Any] = {}
        self._sequence = 0

    def __enter__(self) -> Self:
        # Mode 0700: the shards contain every record, regardless of the output file's mode.
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ConsensusError(f"another process is writing {self.output}") from None
        return self

    def __exit__(self, *_: object) -> None:
        if all(path.name == "lock" for path in self.directory.iterdir()):  # No run was started.
            shutil.rmtree(self.directory, ignore_errors=True)
        self._lock.release()

    def resume_run(self, manifest: Mapping[str, Any], hashes: NDArray[np.uint64]) -> bool:
        """Load the existing run and return whether it can be resumed.

        Raises ConsensusError if its manifest or input differs, or if the output file was not written by this run.
        """
        self._run_metadata = self._read_json("run.json")
        if self._run_metadata and not {"format", "definition"} <= self._run_metadata.keys():
            raise ConsensusError(f"{self.directory / 'run.json'} is corrupt; {OVERWRITE_HINT}")
        if self._run_metadata.get("format", FORMAT) > FORMAT:
            raise ConsensusError(f"{self.directory} was written by a newer version; upgrade consensus to resume")
        if self.output.exists() and _compute_checksum(self.output) not in self._run_metadata.get("outputs", ()):
            raise ConsensusError(f"{self.output} exists and does not match this run's checksum; {OVERWRITE_HINT}")
        if not self._run_metadata:
            return False
        if self._run_metadata["format"] == 1:
            self._run_metadata = _upgrade_format_1(self._run_metadata)
        self._sequence = max((sequence for _, sequence, _ in self._iter_shards()), default=0)
        try:
            self.validate_manifest(manifest)
            self._validate_input(hashes)
        except ConsensusError:
            if self._sequence:
                raise
            return False  # No row was committed, so restarting loses nothing.
        self._quarantine_corrupt_shards(len(hashes))
        return True

    def _quarantine_corrupt_shards(self, row_count: int) -> None:
        corrupt_paths = [path for _, _, path in self._iter_shards() if not _is_valid_shard(path, row_count)]
        if corrupt_paths:
            # Dropping a shard may expose earlier results for its rows, whose provenance may be stale.
            self._run_metadata["holds_to"] = None
            self._write_json("run.json", self._run_metadata)
        for path in corrupt_paths:
            logger.warning(f"{path} is corrupt; reprocessing its rows")
            path.replace(path.with_suffix(".damaged"))

    def _validate_input(self, hashes: NDArray[np.uint64]) -> None:
        try:
            previous = np.load(self.directory / "input.npy", mmap_mode="r")
        except (OSError, EOFError, ValueError, SyntaxError, TokenError) as error:
            raise ConsensusError(f"{self.directory / 'input.npy'} is corrupt; {OVERWRITE_HINT}") from error
        if len(previous) != len(hashes):
            raise ConsensusError(f"the input had {len(previous):,} rows and now has {len(hashes):,}; {OVERWRITE_HINT}")
        if len(changed := np.flatnonzero(previous != hashes)):
            raise ConsensusError(
                f"the input has changed in {format_count(len(changed))}, from row {changed[0] + 1}; {OVERWRITE_HINT}"
            )

    def validate_manifest(self, manifest: Mapping[str, Any]) -> None:
        previous, current = self._run_metadata["definition"], json.loads(json.dumps(manifest))
        if changed := format_differences(find_stale_fields(previous, current), previous, current):
            raise ConsensusError(f"{self.output} was begun with other settings ({changed}); {OVERWRITE_HINT}")

    @property
    def validated_provenance(self) -> object:
        """The provenance that every completed row is known to match, or None. It lets a resume skip per-row checks."""
        return self._run_metadata.get("holds_to")

    def start_run(self, hashes: NDArray[np.uint64]) -> None:
        """Discard the journal's contents and start a new run. An existing output remains until it is replaced."""
        # run.json is deleted first and written last, so that a crash in between leaves no resumable run.
        for path in [self.directory / "run.json", *self.directory.iterdir()]:
            if path.name != "lock":
                path.unlink(missing_ok=True)
        with atomic_write(self.directory / "input.npy") as temporary_path, temporary_path.open("wb") as file:
            np.save(file, hashes)
        outputs = [_compute_checksum(self.output)] if self.output.exists() else []
        self._run_metadata = {"format": FORMAT, "definition": {}, "outputs": outputs}

    def save_manifest(self, manifest: Mapping[str, Any], provenance: object) -> None:
        self.validate_manifest(manifest)
        self._run_metadata["definition"] |= manifest
        self._run_metadata["holds_to"] = provenance
        self._write_json("run.json", self._run_metadata)

    def commit_results(self, results: Collection[RowResult]) -> None:
        self._sequence += 1
        ordered = sorted(results)
        shard = b"".join(b"%d %d %s\n" % result for result in ordered)
        with atomic_write(
            self.directory / f"{ordered[0][0]:010}-{self._sequence:08}-{crc32(shard):08x}.rows"
        ) as temporary_path:
            temporary_path.write_bytes(shard)

    def read_states(self, row_count: int) -> NDArray[np.uint8]:
        states = np.zeros(row_count, np.uint8)
        for row, state, _ in self.iter_results():
            states[row] = state
        return states

    def iter_results(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each row's latest result in row order. A shard is in memory only while the merge is in its range."""
        shards = sorted(self._iter_shards(), reverse=True)
        heap: list[tuple[int, int, int, bytes]] = []
        previous_row = -1
        while shards or heap:
            while shards and (not heap or shards[-1][0] <= heap[0][0]):
                _, sequence, path = shards.pop()
                with path.open("rb") as shard:
                    for line in shard:
                        row_text, state_text, record = line.split(b" ", 2)
                        heapq.heappush(heap, (int(row_text), -sequence, int(state_text), record))
            row, _, state, record = heapq.heappop(heap)
            if row != previous_row:
                yield row, state, record
            previous_row = row

    def record_output_checksum(self, temporary_path: Path) -> None:
        """Store the checksums of the new output and of the file that it replaces. Call this before the rename."""
        current = [_compute_checksum(self.output)] if self.output.exists() else []
        self._run_metadata["outputs"] = [*current, _compute_checksum(temporary_path)]
        self._write_json("run.json", self._run_metadata)

    def read_crash_counts(self) -> dict[int, int]:
        """Return, for each row, the number of crashes during which it was in flight."""
        try:
            stored = self._read_json("strikes.json")
        except ConsensusError:  # A power failure may corrupt it, and it only serves to isolate crashing rows.
            return {}
        crash_counts = {int(row): crash_count for row, crash_count in stored.get("before", {}).items()}
        return crash_counts | {row: crash_counts.get(row, 0) + 1 for row in stored.get("in_flight", ())}

    def record_in_flight(self, crash_counts: Mapping[int, int], in_flight: Iterable[int]) -> None:
        # No fsync: the file must survive a process crash, not a power failure.
        temporary_path = self.directory / "strikes.draft"
        temporary_path.write_text(json.dumps({"before": crash_counts, "in_flight": list(in_flight)}))
        temporary_path.replace(self.directory / "strikes.json")

    def _iter_shards(self) -> Iterator[tuple[int, int, Path]]:
        for path in self.directory.iterdir():
            if match := _SHARD_NAME_PATTERN.fullmatch(path.name):
                yield int(match[1]), int(match[2]), path

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.directory / name
        try:
            stored = msgspec.json.decode(path.read_bytes() or b"{}", type=dict[str, Any]) if path.exists() else {}
        except ValueError as error:
            raise ConsensusError(f"{path} is corrupt; {OVERWRITE_HINT}") from error
        return stored

    def _write_json(self, name: str, value: Mapping[str, Any]) -> None:
        with atomic_write(self.directory / name) as temporary_path:
            temporary_path.write_text(json.dumps(value, indent=1))


def format_differences(field_names: Iterable[str], previous: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    return "; ".join(f"{name} was {previous[name]!r} and is now {current[name]!r}" for name in field_names)


def _is_valid_shard(path: Path, row_count: int) -> bool:
    """Verify a shard's checksum. A format 1 shard has none, so it is validated by parsing."""
    shard = path.read_bytes()
    if checksum := path.stem.split("-")[2:]:
        return checksum == [f"{crc32(shard):08x}"]
    try:
        for row, state, record in (line.split(b" ", 2) for line in shard.splitlines()):
            if not (
                0 <= int(row) < row_count and RowState(int(state)) and is_scored(msgspec.json.decode(record, type=dict))
            ):
                return False
    except ValueError:
        return False
    return shard.endswith(b"\n")


def _upgrade_format_1(run: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a format 1 run.json.

    Format 1 stored the command as a class name, the mock under the default model's name, and unredacted API keys.
    """
    manifest = run["definition"]
    manifest["command"] = "grade" if manifest["command"] == "Grading" else "score"
    if manifest.pop("the mock") and manifest["model"] == "HuggingFaceTB/SmolLM2-360M-Instruct":
        manifest["model"] = "mock-0.7"
    del manifest["record format"]
    manifest |= dict.fromkeys(("second_model", "prompt_for"))  # Absent in format 1, so they must be unset.
    if "engine" in manifest:
        manifest["engine"] = redact_options(manifest["engine"])
    return run | {"format": FORMAT}


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
