"""The request log: one JSON record per line, each with a unique id."""

import codecs
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from consensus.core.errors import ConsensusError
from consensus.core.records import Record, encode, replace


class _RecordId(msgspec.Struct):
    id: str


class RequestLog:
    def __init__(self, path: Path) -> None:
        if path.suffix.casefold() != ".jsonl":
            raise ConsensusError(f"--log must end in .jsonl, got {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that each request is one write. Mode 0600, since records contain conversations.
        self._file = open(path, "a+b", buffering=0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
        self._terminate_last_line()
        self._write_failed = False
        self._id_hashes: set[int] = set()
        with path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    self._id_hashes.add(hash(msgspec.json.decode(line, type=_RecordId).id))

    def assign_unique_ids(self, records: Sequence[Record]) -> list[Record]:
        """Add a random suffix to each id that is already in the log, since labels are joined to it by id."""
        return list(map(self._assign_unique_id, records))

    def append_records(self, records: Sequence[Record]) -> None:
        """Write all of `records`, or none of them.

        Raises:
            OSError: The write failed, as on a full disk.
        """
        now = {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        rows = (record.to_dict() for record in records)
        content = memoryview(b"".join(encode(row if "time" in row else row | now) + b"\n" for row in rows))
        if self._write_failed:  # The truncation below may have failed too.
            self._terminate_last_line()
            self._write_failed = False
        written = 0
        try:
            while written < len(content):  # A disk that fills up gives a short write before it gives an error.
                written += self._file.write(content[written:])
        except OSError:
            self._write_failed = True
            if written:
                self._file.truncate(self._file.tell() - written)
            raise

    def _assign_unique_id(self, record: Record) -> Record:
        if hash(record.id) in self._id_hashes:
            record = replace(record, id=f"{record.id}-{secrets.token_hex(6)}")
        self._id_hashes.add(hash(record.id))
        return record

    def _terminate_last_line(self) -> None:
        """Terminate a truncated last line, dropping any incomplete UTF-8 sequence at its end."""
        self._file.seek(-min(self._file.seek(0, os.SEEK_END), 3), os.SEEK_END)
        if (tail := self._file.read()) and not tail.endswith(b"\n"):
            decoder = codecs.getincrementaldecoder("utf-8")("ignore")
            decoder.decode(tail)
            self._file.truncate(self._file.tell() - len(decoder.getstate()[0]))
            self._file.write(b"\n")
