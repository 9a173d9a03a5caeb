"""Read rows from a file, a directory, a data set or standard input, detecting the format and encoding."""

import codecs
import gzip
import io
import logging
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator
from compression.zstd import ZstdError
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

from consensus.core.errors import ConsensusError, RowError, summarize_error
from consensus.data import serialization
from consensus.data.cells import normalize_header
from consensus.data.readers import batch_files, eval_logs, hf_datasets, json_rows
from consensus.data.readers.delimited import (
    MAX_HEADER_ROWS,
    MAX_LINE_LENGTH,
    RawRow,
    detect_delimiter,
    read_delimited_rows,
)
from consensus.data.readers.splits import select_split_files
from consensus.data.readers.spreadsheets import read_workbook_rows

logger = logging.getLogger("consensus")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv")
_BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".eval")
_SUPPORTED_SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITED_SUFFIXES, *_BINARY_SUFFIXES, ".txt")
_TOOL_HEADERS = frozenset({"span_kind", "context.trace_id", "trace_id", "actual_output", "generated_answer"})
"""These mark the header of a tool's table, which may have no input field's name."""
_HEAD_BYTES = 2**22
_TRUNCATION_HANDLER = "consensus_may_be_cut"
MAX_DOCUMENT_BYTES = 500_000_000
"""Maximum uncompressed size of a file that cannot be streamed."""


class RowReader:
    """A re-iterable stream of rows. JSON documents and workbooks are loaded fully into memory."""

    def __init__(
        self,
        path: str | Path,
        known_headers: Collection[str],
        encoding: str | None = None,
        numeric_headers: Collection[str] = (),
        split: str | None = None,
    ) -> None:
        """`numeric_headers` are the `known_headers` whose workbook cells are read by value instead of as displayed."""
        self._numeric_headers = {normalize_header(header) for header in numeric_headers}
        self.path = Path(path)
        self.name = "standard input" if str(path) == "-" else str(path)
        self._known_headers = {normalize_header(header) for header in known_headers}
        self._get_encoding = cache(lambda file: _resolve_codec(encoding or _detect_encoding(file)))
        self._splits: dict[str, Any] = {}
        self.files: list[Path] = []
        if hf_datasets.is_dataset(path):
            self._splits = hf_datasets.load_splits(path, split)
            return
        if str(path) == "-":
            self._spool = tempfile.NamedTemporaryFile(prefix="consensus-")  # noqa: SIM115  (closed with this object)
            shutil.copyfileobj(sys.stdin.buffer, self._spool)
            self._spool.flush()
            self.files = [Path(self._spool.name)]
        elif self.path.is_dir():
            self.files = sorted(file for file in self.path.rglob("*") if _is_data_file(file, self.path))
            if not self.files:
                raise ConsensusError(f"the directory {path} has no files ending in {', '.join(_SUPPORTED_SUFFIXES)}")
        elif self.path.is_file():
            self.files = [self.path]
        else:
            raise ConsensusError(f"there is no file {path}")
        self._relative_names = (
            {file: str(file.relative_to(self.path)) for file in self.files} if self.path.is_dir() else {}
        )
        self.files = select_split_files(self._relative_names or {self.files[0]: self.path.name}, split, self.name)

    def __iter__(self) -> Iterator[tuple[str, RawRow]]:
        """Yield each row with its relative file name, which is empty unless the input is a directory or a data set."""
        if self._splits:
            return (
                (name, _restore_row(row))
                for name, dataset in self._splits.items()
                for row in hf_datasets.read_dataset_rows(dataset)
            )
        if not self.path.is_dir():
            return (("", row) for row in self._read_file(self.files[0]))
        return (
            (self._relative_names[file], row) for file, row in batch_files.join_batch_rows(self.files, self._read_file)
        )

    def _read_file(self, file: Path) -> Iterator[RawRow]:
        name = self._relative_names.get(file, self.name)
        try:
            yield from map(_restore_row, self._read_raw_rows(file))
        except UnicodeDecodeError as error:
            raise ConsensusError(
                f"{name} is not valid {error.encoding} text; save it as UTF-8, or pass --encoding"
            ) from error
        except (OSError, EOFError, LookupError, ValueError, SyntaxError, zlib.error, ZstdError, BadZipFile) as error:
            raise ConsensusError(f"cannot read {name}: {summarize_error(error)}") from error

    def _read_raw_rows(self, file: Path) -> Iterator[RawRow]:
        with _open_binary(file) as stream:
            magic = stream.read(4)
            stream.seek(0)
            if magic == b"PAR1":
                yield from _read_parquet_rows(stream, self._relative_names.get(file, ""))
            elif magic == b"PK\x03\x04":
                yield from self._read_archive_rows(stream)
            elif magic == b"\xd0\xcf\x11\xe0":
                yield from read_workbook_rows(stream, self._known_headers, self._numeric_headers)
            elif _get_suffix(file) in _BINARY_SUFFIXES:
                raise ConsensusError(f"the content is not a {_get_suffix(file)} file")
            else:
                errors = _TRUNCATION_HANDLER if _get_suffix(file) in _JSON_SUFFIXES else "strict"
                with io.TextIOWrapper(stream, self._get_encoding(file), errors, newline="") as text:
                    yield from eval_logs.convert_lm_eval_rows(self._read_text_rows(text, _get_suffix(file)), file.name)

    def _read_archive_rows(self, stream: IO[bytes]) -> Iterator[RawRow]:
        archive = ZipFile(stream)
        sizes = [member.file_size for member in archive.infolist()]
        if eval_logs.is_inspect_archive(archive):
            _check_size(max(sizes))
            return eval_logs.read_inspect_archive(archive)
        _check_size(sum(sizes))
        stream.seek(0)
        return read_workbook_rows(stream, self._known_headers, self._numeric_headers)

    def _read_text_rows(self, text: io.TextIOWrapper, suffix: str) -> Iterator[RawRow]:
        prefix = text.read(_HEAD_BYTES)
        head = list(islice(io.StringIO(prefix, newline=""), MAX_HEADER_ROWS))
        leading_line = next((line.strip() for line in head if line.strip()), "")
        if "\0" in leading_line:
            raise ConsensusError("the content is not text; save it as UTF-8, or pass --encoding")
        if suffix in _JSON_SUFFIXES or (
            (suffix not in _DELIMITED_SUFFIXES and leading_line.startswith(("{", "[{", '["'))) or leading_line == "["
        ):
            is_one_long_line = suffix == ".json" and head == [prefix] and len(prefix) == _HEAD_BYTES
            if is_one_long_line or json_rows.is_document(head, self._known_headers):
                return json_rows.read_json_document(_read_document_bytes(text), self._known_headers)
            return json_rows.read_json_lines(_iter_lines(text))
        known_headers = self._known_headers | _TOOL_HEADERS
        delimiter, has_header = detect_delimiter(head, known_headers)
        if has_header or suffix in _DELIMITED_SUFFIXES:
            return read_delimited_rows(_iter_lines(text), delimiter, known_headers)
        return (
            RawRow(line_number, {"question": line.strip()})
            for line_number, line in enumerate(_iter_lines(text), 1)
            if line.strip()
        )


def _ignore_truncated_character(error: UnicodeError) -> tuple[str, int]:
    """Ignore an incomplete multibyte sequence at end of file, so that a truncated log loses only its last line."""
    if isinstance(error, UnicodeDecodeError) and error.reason == "unexpected end of data":
        return "", error.end
    raise error


codecs.register_error(_TRUNCATION_HANDLER, _ignore_truncated_character)


def _restore_row(row: RawRow) -> RawRow:
    try:
        cells = serialization.restore_record(row.cells)
    except RowError as error:
        return row._replace(error=str(error))
    return row if cells is row.cells else row._replace(cells=cells)


def _is_data_file(file: Path, directory: Path) -> bool:
    parts = file.relative_to(directory).parts
    is_hidden = any(part.startswith((".", "_", "~$")) or part.endswith(".journal") for part in parts)
    return file.is_file() and not is_hidden and _get_suffix(file) in _SUPPORTED_SUFFIXES


def _get_suffix(file: Path) -> str:
    return Path(file.name.casefold().removesuffix(".gz")).suffix


def _open_binary(file: Path) -> Any:
    with file.open("rb") as stream:
        is_gzip = stream.read(2) == b"\x1f\x8b"
    return gzip.open(file) if is_gzip else file.open("rb")


def _detect_encoding(file: Path) -> str:
    import chardet

    with _open_binary(file) as stream:
        head = stream.read(_HEAD_BYTES)
    # With legacy encodings enabled, one curly quote in English text is detected as a Macintosh or DOS letter.
    encoding = chardet.detect(head, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_HEAD_BYTES)["encoding"]
    if encoding in (None, "ascii", "utf-8"):
        return "utf-8"
    if encoding != "UTF-8-SIG":
        logger.warning(f"reading {file.name} as {encoding}; pass --encoding to override")
    return str(encoding)


def _resolve_codec(name: str) -> str:
    """Map every alias of UTF-8 to `utf-8-sig`, which strips a byte order mark."""
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _iter_lines(text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for line_number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ConsensusError(f"line {line_number} is over the limit of {MAX_LINE_LENGTH:,} characters")
        yield line


def _read_document_bytes(text: io.TextIOWrapper) -> bytes:
    """Read the whole file. The size is checked first by seeking, which uses constant memory for gzip input."""
    stream = cast("IO[bytes]", text.buffer)
    stream.seek(MAX_DOCUMENT_BYTES)
    _check_size(MAX_DOCUMENT_BYTES + len(stream.read(1)))
    text.seek(0)
    return text.read().encode()


def _check_size(size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        raise ConsensusError(
            f"the uncompressed size is over the limit of {MAX_DOCUMENT_BYTES:,} bytes; use JSON Lines or CSV"
        )


def _read_parquet_rows(stream: IO[bytes], relative_path: str) -> Iterator[RawRow]:
    """Yield the rows of a Parquet file, with Hive partition columns parsed from its path, such as topic=maps."""
    from pyarrow import parquet

    pairs = (
        map(unquote, directory.split("=", 1)) for directory in Path(relative_path).parent.parts if "=" in directory
    )
    partition = {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}
    record_batches = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(
        1024, use_threads=False
    )
    rows = (row for record_batch in record_batches for row in record_batch.to_pylist())
    return (
        RawRow(line_number, serialization.TypedTableRow(partition | row)) for line_number, row in enumerate(rows, 1)
    )
